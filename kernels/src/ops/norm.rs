//! Root-mean-square normalisation of the last dimension.

use candle_core::{Result, Tensor, bail};

use crate::backend::{Backend, Body, Op};
use crate::cpu::{on_host, with_view, with_views};

pub struct RmsNorm {
    weight: Tensor,
    eps: f32,
    backend: Backend,
}

impl RmsNorm {
    pub fn new(backend: &Backend, weight: Vec<f32>, eps: f32) -> Result<Self> {
        Ok(Self { weight: Tensor::new(weight, &backend.device)?, eps, backend: backend.clone() })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self.backend.body(Op::Norm) {
            Body::Cpu => {
                let cpu = &self.backend.cpu;
                let y = with_views(x, &self.weight, |x, weight| cpu.rms_norm(x, weight.row(0), self.eps))?;
                on_host(y, x.shape())
            }
            Body::Gpu => candle_nn::ops::rms_norm(&x.contiguous()?, &self.weight, self.eps),
            Body::Portable => candle_nn::ops::rms_norm_slow(x, &self.weight, self.eps),
        }
    }

    /// Adds `update` to the residual stream `x`. Gives that sum, and its norm.
    pub fn add_norm(&self, x: &Tensor, update: &Tensor) -> Result<(Tensor, Tensor)> {
        if x.dims() != update.dims() {
            bail!("{update:?} cannot be added to {x:?}");
        }
        if self.backend.body(Op::Norm) != Body::Cpu {
            let sum = (x + update)?;
            let normed = self.forward(&sum)?;
            return Ok((sum, normed));
        }
        let (sum, normed) = with_view(&self.weight, |weight| {
            with_views(x, update, |x, update| self.backend.cpu.add_norm(x, update, weight.row(0), self.eps))
        })??;
        Ok((on_host(sum, x.shape())?, on_host(normed, x.shape())?))
    }
}
