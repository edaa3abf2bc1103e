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

use remote::RemoteModel;

use super::repository::Repository;
use crate::checkpoint::{ModelSummary, SupportedArchs};
use crate::error::Result;
use crate::placement::MachineMemory;
use crate::progress::LoadObserver;

/// Downloads a model unless `check` refuses it. Returns its folder, or its first GGUF file.
pub fn model(
    repository: &Repository,
    machine: &MachineMemory,
    supported: SupportedArchs,
    observer: &LoadObserver,
    check: impl FnOnce(&ModelSummary) -> Result<()>,
) -> Result<PathBuf> {
    RemoteModel::open(repository, machine, supported)?.download(observer, check)
}

/// Reads only a model's headers.
pub fn summary(
    repository: &Repository,
    machine: &MachineMemory,
    supported: SupportedArchs,
) -> Result<ModelSummary> {
    RemoteModel::open(repository, machine, supported)?.summary()
}
