//! Everything that needs the network, and so the `hub` feature: reads a model's headers, and downloads its files.

mod executor;
mod publish;
mod remote;
mod retry;
mod settings;
mod transfer;
mod transport;
mod xet;

use std::path::PathBuf;

use remote::Remote;

use super::repository::Repository;
use crate::checkpoint::{Outline, Supported};
use crate::error::Result;
use crate::placement::Machine;

/// Downloads a model unless `check` refuses it. Returns its folder, or its first GGUF file.
pub fn model(
    repository: &Repository,
    machine: &Machine,
    supported: Supported,
    check: impl FnOnce(&Outline) -> Result<()>,
) -> Result<PathBuf> {
    Remote::open(repository, machine, supported)?.download(check)
}

/// Reads only a model's headers.
pub fn outline(repository: &Repository, machine: &Machine, supported: Supported) -> Result<Outline> {
    Remote::open(repository, machine, supported)?.outline()
}
