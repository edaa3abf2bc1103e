//! Launches the product of a tensor with its gate.

use candle_core::{Result, bail};

use crate::gpu::args::{self, JobKind};
use crate::gpu::driver::THREADS;
use crate::gpu::queue::KernelJob;
use crate::gpu::storage::DeviceTensor;
use crate::spec::OutputGate;

/// `x * activation(gate)`. The gate is shaped like `x`, or has one value for each of its rows.
pub fn gated(x: &DeviceTensor, gate: &DeviceTensor, activation: OutputGate) -> Result<DeviceTensor> {
    let (tokens, heads, width) = x.by_head();
    let is_per_value = gate.by_head() == x.by_head();
    if !(is_per_value || gate.by_head() == (tokens, heads, 1)) || x.gpu() != gate.gpu() {
        bail!("{:?} cannot gate {:?}", gate.shape(), x.shape());
    }
    let out = DeviceTensor::empty(x.gpu(), x.shape())?;
    let args = args::Gate {
        x: x.rows(),
        gate: gate.rows(),
        out: out.buffer().address(),
        tokens: tokens as u32,
        heads: heads as u32,
        width: width as u32,
        is_per_value: is_per_value.into(),
        is_silu: (activation == OutputGate::Silu).into(),
        unused: 0,
    };
    let job = KernelJob::small(JobKind::Gate, x.shape().elem_count().div_ceil(THREADS), args);
    // SAFETY: the shapes were checked, and `out` was made to fit.
    unsafe { x.gpu().job(job, &[Some(x.buffer()), Some(gate.buffer())], &[Some(out.buffer())]) };
    Ok(out)
}
