//! Matrix products.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::backend::{Backend, Body, Op};
use crate::cpu::{Cpu, Panels, on_host, with_view};
use crate::gpu::DeviceLinear;
use crate::matrix::Matrix;

enum Weights {
    Cpu(Arc<Cpu>, Panels),
    Gpu(DeviceLinear),
    Portable(Vec<Matrix>),
}

/// `x Wᵀ + b`, with one `W` for all of `x` or one for each head.
pub struct Linear {
    weights: Weights,
    heads: usize,
    rows: usize,
    bias: Option<Tensor>,
}

impl Linear {
    /// Maps `[.., cols]` to `[.., rows]`.
    pub fn new(backend: &Backend, weight: Matrix) -> Result<Self> {
        Self::per_head(backend, vec![weight])
    }

    /// Maps `[tokens, heads, cols]` to `[tokens, heads, rows]`.
    pub fn per_head(backend: &Backend, stack: Vec<Matrix>) -> Result<Self> {
        let heads = stack.len();
        let rows = stack[0].rows();
        let weights = match backend.body(Op::Linear) {
            Body::Cpu => Weights::Cpu(backend.cpu.clone(), backend.panels(stack)?),
            Body::Gpu => Weights::Gpu(DeviceLinear::new(backend, &stack)?),
            Body::Portable => Weights::Portable(stack),
        };
        Ok(Self { weights, heads, rows, bias: None })
    }

    pub fn with_bias(self, bias: Option<Tensor>) -> Self {
        Self { bias, ..self }
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (leading, cols) = x.dims().split_at(x.rank() - 1);
        let dims = [leading, &[self.rows]].concat();
        let by_head = || x.reshape(((), self.heads, cols[0]));
        let y = match &self.weights {
            Weights::Cpu(cpu, panels) => on_host(with_view(x, |x| cpu.linear(panels, x))?, dims)?,
            Weights::Gpu(weight) => weight.forward(&by_head()?)?.reshape(dims)?,
            Weights::Portable(stack) => {
                let x = by_head()?;
                let head = |(head, weight)| product(&x.narrow(1, head, 1)?.squeeze(1)?, weight);
                let heads = stack.iter().enumerate().map(head).collect::<Result<Vec<_>>>()?;
                Tensor::stack(&heads, 1)?.reshape(dims)?
            }
        };
        match &self.bias {
            Some(bias) => y.broadcast_add(bias),
            None => Ok(y),
        }
    }
}

/// The portable product: the weight is expanded to f32 for this one use.
pub(super) fn product(x: &Tensor, weight: &Matrix) -> Result<Tensor> {
    x.contiguous()?.matmul(&weight.tensor(x.device())?.t()?)
}
