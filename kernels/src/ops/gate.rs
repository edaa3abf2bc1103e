//! A gate on attention's output.

use candle_core::{Result, bail};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{on_host, with_views};
use crate::gpu;
use crate::spec::OutputGate;
use crate::storage::Tensor;

/// `x * sigmoid(gate)`
pub struct SigmoidGate(Backend);

impl SigmoidGate {
    pub fn new(backend: &Backend) -> Self {
        Self(backend.clone())
    }

    /// `x` and `gate` have one shape. Either may be narrowed from wider heads, which costs no copy.
    pub fn forward(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        if x.dims() != gate.dims() {
            bail!("{:?} cannot gate {:?}", gate.shape(), x.shape());
        }
        Ok(match self.0.implementation(Op::Gate) {
            Implementation::Cpu => {
                let y =
                    with_views(&x.on_host()?, &gate.on_host()?, |x, gate| self.0.cpu.sigmoid_gate(x, gate))?;
                on_host(y, x.shape())?.into()
            }
            Implementation::Gpu(gpu) => {
                gpu::gated(&x.on_gpu(gpu)?, &gate.on_gpu(gpu)?, OutputGate::Sigmoid)?.into()
            }
            Implementation::Portable => (x.on_host()? * candle_nn::ops::sigmoid(&gate.on_host()?)?)?.into(),
        })
    }
}
