//! Launches the product of a tensor with its gate.

use candle_core::{Result, bail};

use crate::gpu::args::{self, JobKind};
use crate::gpu::driver::THREADS;
use crate::gpu::queue::KernelJob;
use crate::gpu::storage::DeviceTensor;
use crate::spec::Activation;

/// `x * activation(gate)`. The gate is shaped like `x`, or has one value for each of its rows.
pub fn gated(x: &DeviceTensor, gate: &DeviceTensor, activation: Activation) -> Result<DeviceTensor> {
    let (tokens, heads, width) = x.by_head();
    let is_per_value = gate.by_head() == x.by_head();
    if !(is_per_value || gate.by_head() == (tokens, heads, 1)) || x.gpu() != gate.gpu() {
        bail!("{:?} cannot gate {:?}", gate.shape(), x.shape());
    }
    let out = DeviceTensor::empty(x.gpu(), x.shape())?;
    // The numbers are those of `source/args.h`.
    let (activation, limit) = match activation {
        Activation::Sigmoid => (0, f32::INFINITY),
        Activation::Silu { limit } => (1, limit),
        Activation::Gelu => (2, f32::INFINITY),
        Activation::GeluTanh => (3, f32::INFINITY),
    };
    let args = args::Gate {
        x: x.rows(),
        gate: gate.rows(),
        out: out.buffer().address(),
        tokens: tokens as u32,
        heads: heads as u32,
        width: width as u32,
        is_per_value: is_per_value.into(),
        activation,
        limit,
    };
    let job = KernelJob::small(JobKind::Gate, x.shape().elem_count().div_ceil(THREADS), args);
    // SAFETY: the shapes were checked, and `out` was made to fit.
    unsafe { x.gpu().job(job, &[Some(x.buffer()), Some(gate.buffer())], &[Some(out.buffer())]) };
    Ok(out)
}
