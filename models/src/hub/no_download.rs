//! Stands in for `download/` in a build without the `hub` feature.

use std::path::PathBuf;

use super::repository::Repository;
use crate::checkpoint::{Outline, Supported};
use crate::error::Result;
use crate::placement::Machine;

const NO_HUB: &str = "it is neither a local path nor in the hub's cache, and this build cannot download; \
                      enable ruminate's `hub` feature, or run `ruminate pull` first";

pub fn model(
    repository: &Repository,
    _: &Machine,
    _: Supported,
    _: impl FnOnce(&Outline) -> Result<()>,
) -> Result<PathBuf> {
    Err(repository.error(NO_HUB))
}

pub fn outline(repository: &Repository, _: &Machine, _: Supported) -> Result<Outline> {
    Err(repository.error(NO_HUB))
}
