//! Matrix products.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Result};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{Cpu, Panels, on_host, with_view};
use crate::gpu::DeviceLinear;
use crate::storage::Tensor;
use crate::weights::Matrix;

enum LinearImpl {
    Cpu(Arc<Cpu>, Panels),
    Gpu(DeviceLinear),
    Portable(Vec<Matrix>),
}

/// `x Wᵀ + b`, with one `W` for all of `x` or one for each head.
pub struct Linear {
    weights: LinearImpl,
    heads: usize,
    rows: usize,
    bias: Option<Vec<f32>>,
}

impl Linear {
    /// Maps `[.., cols]` to `[.., rows]`.
    pub fn new(backend: &Backend, weight: Matrix) -> Result<Self> {
        Self::with_bias(backend, vec![weight], None)
    }

    /// Maps `[tokens, heads, cols]` to `[tokens, heads, rows]`.
    pub fn per_head(backend: &Backend, stack: Vec<Matrix>) -> Result<Self> {
        Self::with_bias(backend, stack, None)
    }

    /// All heads share the bias.
    pub fn with_bias(backend: &Backend, stack: Vec<Matrix>, bias: Option<&[f32]>) -> Result<Self> {
        let heads = stack.len();
        let rows = stack[0].rows();
        let weights = match backend.implementation(Op::Linear) {
            Implementation::Cpu => LinearImpl::Cpu(backend.cpu.clone(), backend.panels(stack)?),
            Implementation::Gpu(gpu) => LinearImpl::Gpu(DeviceLinear::new(gpu, &stack, bias, backend.exact)?),
            Implementation::Portable => LinearImpl::Portable(stack),
        };
        Ok(Self { weights, heads, rows, bias: bias.map(Vec::from) })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let dims = self.output_dims(x);
        match &self.weights {
            LinearImpl::Cpu(cpu, panels) => {
                let mut y = with_view(&x.on_host()?, |x| cpu.linear(panels, x))?;
                if let Some(bias) = &self.bias {
                    cpu.add_bias(&mut y, bias);
                }
                Ok(on_host(y, dims)?.into())
            }
            LinearImpl::Gpu(linear) => {
                Tensor::from(linear.forward(&self.by_head(x)?.on_gpu(linear.gpu())?)?).reshape(dims)
            }
            LinearImpl::Portable(stack) => {
                let x = self.by_head(x)?.on_host()?;
                let head = |(head, weight)| product(&x.narrow(1, head, 1)?.squeeze(1)?, weight);
                let heads = stack.iter().enumerate().map(head).collect::<Result<Vec<_>>>()?;
                let mut y = candle_core::Tensor::stack(&heads, 1)?.reshape(dims)?;
                if let Some(bias) = &self.bias {
                    y = y.broadcast_add(&candle_core::Tensor::new(&bias[..], &Device::Cpu)?)?;
                }
                Ok(y.into())
            }
        }
    }

    /// As [`Self::forward`] on `[tokens, cols]`, where only some runs of each token's outputs are wanted. The CPU
    /// skips the weights of most others, and gives minus infinity for them.
    pub fn forward_outputs(&self, x: &Tensor, wanted: &[Vec<Range<usize>>]) -> Result<Tensor> {
        let (LinearImpl::Cpu(cpu, panels), 1, None) = (&self.weights, self.heads, &self.bias) else {
            return self.forward(x);
        };
        let outputs = with_view(&x.on_host()?, |x| cpu.linear_outputs(panels, x, wanted))?;
        Ok(on_host(outputs, self.output_dims(x))?.into())
    }

    pub(super) fn on_device(&self) -> Option<&DeviceLinear> {
        match &self.weights {
            LinearImpl::Gpu(linear) => Some(linear),
            LinearImpl::Cpu(..) | LinearImpl::Portable(_) => None,
        }
    }

    fn by_head(&self, x: &Tensor) -> Result<Tensor> {
        x.reshape(((), self.heads, x.dim(candle_core::D::Minus1)?))
    }

    fn output_dims(&self, x: &Tensor) -> Vec<usize> {
        [&x.dims()[..x.dims().len() - 1], &[self.rows]].concat()
    }
}

/// The portable product: the weight is expanded to f32 for this one use.
pub(super) fn product(x: &candle_core::Tensor, weight: &Matrix) -> Result<candle_core::Tensor> {
    x.contiguous()?.matmul(&weight.tensor(x.device())?.t()?)
}
