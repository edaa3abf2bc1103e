//! A model's forward pass, which a GPU records once for all decode steps of one shape.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::step_metadata::StepMetadata;
use super::tensor::Tensor;
use crate::gpu::DevicePass;

/// Tells some weights, or a cache, from all others.
#[derive(Clone, Copy)]
pub struct OwnerId(u64);

impl OwnerId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// Gives what `pass` gives, though it may not be called.
///
/// The pass may use only `step`, `input`, and what its `owners` hold. It must do the same whenever those are of the
/// same shapes, and have no effect but through its ops.
pub fn run_pass<E>(
    step: &StepMetadata,
    owners: [OwnerId; 2],
    input: &Tensor,
    pass: impl FnOnce() -> Result<Vec<Tensor>, E>,
) -> Result<Vec<Tensor>, E> {
    let on_device = step.device.as_ref().zip(input.as_device());
    let owners = owners.map(|owner| owner.0);
    let Some(device_pass) = on_device.and_then(|(step, input)| DevicePass::new(step, &owners, input)) else {
        return pass();
    };
    if let Some(outputs) = device_pass.replay() {
        return Ok(outputs.into_iter().map(Tensor::from).collect());
    }
    let recording = device_pass.record();
    let outputs = pass()?;
    Ok(match outputs.iter().map(|tensor| tensor.as_device().cloned()).collect() {
        Some(on_device) => recording.finish(on_device).into_iter().map(Tensor::from).collect(),
        None => outputs,
    })
}
