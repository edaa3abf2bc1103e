//! Normalisation of the last dimension.

use std::sync::Arc;

use candle_core::{D, Device, Result, bail};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{Cpu, NormWeights, on_host, with_view, with_views};
use crate::gpu::DeviceNorm;
use crate::storage::Tensor;

enum NormImpl {
    Cpu(Arc<Cpu>, NormWeights),
    Gpu(DeviceNorm),
    Portable(NormWeights),
}

pub struct Norm(NormImpl);

impl Norm {
    /// `weight * x / rms(x)`
    pub fn rms(backend: &Backend, weight: Vec<f32>, eps: f32) -> Result<Self> {
        Self::new(backend, NormWeights { weight, bias: None, eps })
    }

    /// An RMS norm of the centred values, plus a bias.
    pub fn layer(backend: &Backend, weight: Vec<f32>, bias: Vec<f32>, eps: f32) -> Result<Self> {
        Self::new(backend, NormWeights { weight, bias: Some(bias), eps })
    }

    fn new(backend: &Backend, weights: NormWeights) -> Result<Self> {
        Ok(Self(match backend.implementation(Op::Norm) {
            Implementation::Cpu => NormImpl::Cpu(backend.cpu.clone(), weights),
            Implementation::Gpu(gpu) => {
                NormImpl::Gpu(DeviceNorm::new(gpu, &weights.weight, weights.bias.as_deref(), weights.eps)?)
            }
            Implementation::Portable => NormImpl::Portable(weights),
        }))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match &self.0 {
            NormImpl::Cpu(cpu, weights) => {
                on_host(with_view(&x.on_host()?, |x| cpu.norm(x, weights))?, x.shape())?.into()
            }
            NormImpl::Gpu(norm) => norm.forward(&x.on_gpu(norm.gpu())?)?.into(),
            NormImpl::Portable(weights) => portable(&x.on_host()?, weights)?.into(),
        })
    }

    /// Adds `update` to the residual stream `x`. Gives that sum, and its norm.
    pub fn add_norm(&self, x: &Tensor, update: &Tensor) -> Result<(Tensor, Tensor)> {
        if x.dims() != update.dims() {
            bail!("{:?} cannot be added to {:?}", update.shape(), x.shape());
        }
        match &self.0 {
            NormImpl::Cpu(cpu, weights) => {
                let (sum, normed) = with_views(&x.on_host()?, &update.on_host()?, |x, update| {
                    cpu.add_norm(x, update, weights)
                })?;
                Ok((on_host(sum, x.shape())?.into(), on_host(normed, x.shape())?.into()))
            }
            NormImpl::Gpu(norm) => {
                let (sum, normed) = norm.add_norm(&x.on_gpu(norm.gpu())?, &update.on_gpu(norm.gpu())?)?;
                Ok((sum.into(), normed.into()))
            }
            NormImpl::Portable(weights) => {
                let sum = (x.on_host()? + update.on_host()?)?;
                let normed = portable(&sum, weights)?;
                Ok((sum.into(), normed.into()))
            }
        }
    }
}

fn portable(x: &candle_core::Tensor, weights: &NormWeights) -> Result<candle_core::Tensor> {
    let vector = |values: &[f32]| candle_core::Tensor::new(values, &Device::Cpu);
    let rms_norm = |x| candle_nn::ops::rms_norm_slow(x, &vector(&weights.weight)?, weights.eps);
    let Some(bias) = &weights.bias else { return rms_norm(x) };
    let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
    rms_norm(&centred)?.broadcast_add(&vector(bias)?)
}
