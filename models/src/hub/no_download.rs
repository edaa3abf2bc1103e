//! Stands in for `download/` in a build without the `hub` feature.

use std::path::PathBuf;

use super::repository::Repository;
use crate::checkpoint::{ModelSummary, SupportedArchs};
use crate::error::Result;
use crate::placement::MachineMemory;
use crate::progress::LoadObserver;

const NO_HUB: &str = "it is neither a local path nor in the hub's cache, and this build cannot download; \
                      enable ruminate's `hub` feature, or run `ruminate pull` first";

pub fn model(
    repository: &Repository,
    _: &MachineMemory,
    _: SupportedArchs,
    _: &LoadObserver,
    _: impl FnOnce(&ModelSummary) -> Result<()>,
) -> Result<PathBuf> {
    Err(repository.error(NO_HUB))
}

pub fn summary(repository: &Repository, _: &MachineMemory, _: SupportedArchs) -> Result<ModelSummary> {
    Err(repository.error(NO_HUB))
}
