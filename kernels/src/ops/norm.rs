//! Normalisation of the last dimension.

use std::sync::Arc;

use candle_core::{D, Device, Result, bail};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{Cpu, on_host, with_view, with_views};
use crate::gpu::DeviceNorm;
use crate::storage::Tensor;

enum NormImpl {
    Cpu(Arc<Cpu>),
    Gpu(DeviceNorm),
    Portable,
}

/// `weight * x / rms(x)`
pub struct RmsNorm {
    weight: candle_core::Tensor,
    eps: f32,
    implementation: NormImpl,
}

impl RmsNorm {
    pub fn new(backend: &Backend, weight: Vec<f32>, eps: f32) -> Result<Self> {
        Self::with_bias_on_gpu(backend, weight, None, eps)
    }

    fn with_bias_on_gpu(backend: &Backend, weight: Vec<f32>, bias: Option<&[f32]>, eps: f32) -> Result<Self> {
        let implementation = match backend.implementation(Op::Norm) {
            Implementation::Cpu => NormImpl::Cpu(backend.cpu.clone()),
            Implementation::Gpu(gpu) => NormImpl::Gpu(DeviceNorm::new(gpu, &weight, bias, eps)?),
            Implementation::Portable => NormImpl::Portable,
        };
        Ok(Self { weight: candle_core::Tensor::new(weight, &Device::Cpu)?, eps, implementation })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match &self.implementation {
            NormImpl::Cpu(cpu) => {
                let y = with_views(&x.on_host()?, &self.weight, |x, weight| {
                    cpu.rms_norm(x, weight.row(0), self.eps)
                })?;
                on_host(y, x.shape())?.into()
            }
            NormImpl::Gpu(norm) => norm.forward(&x.on_gpu(norm.gpu())?)?.into(),
            NormImpl::Portable => {
                candle_nn::ops::rms_norm_slow(&x.on_host()?, &self.weight, self.eps)?.into()
            }
        })
    }

    /// Adds `update` to the residual stream `x`. Gives that sum, and its norm.
    pub fn add_norm(&self, x: &Tensor, update: &Tensor) -> Result<(Tensor, Tensor)> {
        if x.dims() != update.dims() {
            bail!("{:?} cannot be added to {:?}", update.shape(), x.shape());
        }
        match &self.implementation {
            NormImpl::Cpu(cpu) => {
                let x = x.on_host()?;
                let update = update.on_host()?;
                let (sum, normed) = with_view(&self.weight, |weight| {
                    with_views(&x, &update, |x, update| cpu.add_norm(x, update, weight.row(0), self.eps))
                })??;
                Ok((on_host(sum, x.shape())?.into(), on_host(normed, x.shape())?.into()))
            }
            NormImpl::Gpu(norm) => {
                let (sum, normed) = norm.add_norm(&x.on_gpu(norm.gpu())?, &update.on_gpu(norm.gpu())?)?;
                Ok((sum.into(), normed.into()))
            }
            NormImpl::Portable => {
                let sum = Tensor::from((x.on_host()? + update.on_host()?)?);
                let normed = self.forward(&sum)?;
                Ok((sum, normed))
            }
        }
    }

    fn on_device(&self) -> Option<&DeviceNorm> {
        match &self.implementation {
            NormImpl::Gpu(norm) => Some(norm),
            NormImpl::Cpu(_) | NormImpl::Portable => None,
        }
    }
}

/// An RMS norm of the centred values, plus a bias.
pub struct LayerNorm {
    norm: RmsNorm,
    bias: candle_core::Tensor,
}

impl LayerNorm {
    pub fn new(backend: &Backend, weight: Vec<f32>, bias: Vec<f32>, eps: f32) -> Result<Self> {
        let norm = RmsNorm::with_bias_on_gpu(backend, weight, Some(&bias), eps)?;
        Ok(Self { norm, bias: candle_core::Tensor::new(bias, &Device::Cpu)? })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if self.norm.on_device().is_some() {
            return self.norm.forward(x);
        }
        let x = x.on_host()?;
        let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        Ok(self.norm.forward(&centred.into())?.on_host()?.broadcast_add(&self.bias)?.into())
    }
}
