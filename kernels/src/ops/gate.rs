//! The product of a tensor with a function of its gate.

use candle_core::{Result, bail};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{on_host, with_views};
use crate::gpu;
use crate::spec::Activation;
use crate::storage::Tensor;

pub struct Gate {
    backend: Backend,
    activation: Activation,
}

impl Gate {
    pub fn new(backend: &Backend, activation: Activation) -> Self {
        Self { backend: backend.clone(), activation }
    }

    /// `x` and `gate` have one shape. Either may be narrowed from wider heads, which costs no copy.
    pub fn forward(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        if x.dims() != gate.dims() {
            bail!("{:?} cannot gate {:?}", gate.shape(), x.shape());
        }
        Ok(match self.backend.implementation(Op::Gate) {
            Implementation::Cpu => {
                let cpu = &self.backend.cpu;
                let y = with_views(&x.on_host()?, &gate.on_host()?, |x, gate| {
                    cpu.gate(x, gate, self.activation)
                })?;
                on_host(y, x.shape())?.into()
            }
            Implementation::Gpu(gpu) => {
                gpu::gated(&x.on_gpu(gpu)?, &gate.on_gpu(gpu)?, self.activation)?.into()
            }
            Implementation::Portable => self.portable(&x.on_host()?, &gate.on_host()?)?.into(),
        })
    }

    fn portable(&self, x: &candle_core::Tensor, gate: &candle_core::Tensor) -> Result<candle_core::Tensor> {
        match self.activation {
            Activation::Sigmoid => x * candle_nn::ops::sigmoid(gate)?,
            Activation::Silu { limit } => x.clamp(-limit, limit)? * gate.minimum(limit)?.silu()?,
            Activation::Gelu => x * (gate * std::f64::consts::FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
            Activation::GeluTanh => {
                let cubic = (gate + ((gate.sqr()? * gate)? * 0.044_715)?)?;
                x * (cubic * std::f64::consts::FRAC_2_PI.sqrt())?.tanh()?.affine(0.5, 0.5)?
            }
        }
    }
}
