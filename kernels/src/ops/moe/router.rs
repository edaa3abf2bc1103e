//! The choice of each token's experts.

use std::sync::Arc;

use candle_core::{D, Device, Result};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{Cpu, with_view};
use crate::format::Format;
use crate::gpu::{DeviceRouter, DeviceRouting};
use crate::ops::linear::Linear;
use crate::spec::{Gating, RouterConfig};
use crate::storage::Tensor;
use crate::weights::Matrix;

/// Each token's experts and their weights, token after token.
pub(crate) enum Routing {
    Host(Vec<u32>, Vec<f32>),
    Device(DeviceRouting),
}

impl Routing {
    pub fn into_host(self) -> Result<(Vec<u32>, Vec<f32>)> {
        match self {
            Self::Host(experts, weights) => Ok((experts, weights)),
            Self::Device(routing) => routing.download(),
        }
    }
}

enum RouterImpl {
    Cpu(Arc<Cpu>, Linear),
    Gpu(DeviceRouter),
    Portable(Linear),
}

/// Picks the experts with the highest `score + bias`, and weighs them by score alone.
pub struct Router {
    gate: RouterImpl,
    bias: Vec<f32>,
    config: RouterConfig,
}

impl Router {
    pub fn new(
        backend: &Backend,
        gate: &Matrix,
        bias: Option<Vec<f32>>,
        config: RouterConfig,
    ) -> Result<Self> {
        let bias = bias.unwrap_or_else(|| vec![0.0; gate.rows()]);
        // The gate is always f32, as a rounded score would pick other experts.
        let gate = backend.convert(gate, Format::F32)?;
        let gate = match backend.implementation(Op::Router) {
            Implementation::Cpu => RouterImpl::Cpu(backend.cpu.clone(), Linear::new(&backend.host(), gate)?),
            Implementation::Gpu(gpu) => RouterImpl::Gpu(DeviceRouter::new(gpu, gate, &bias, config)?),
            Implementation::Portable => RouterImpl::Portable(Linear::new(&backend.host(), gate)?),
        };
        Ok(Self { gate, bias, config })
    }

    pub(crate) fn forward(&self, x: &Tensor) -> Result<Routing> {
        match &self.gate {
            RouterImpl::Cpu(cpu, gate) => {
                let logits = gate.forward(x)?.on_host()?;
                let (experts, weights) =
                    with_view(&logits, |logits| cpu.route(logits, &self.bias, &self.config))?;
                Ok(Routing::Host(experts, weights))
            }
            RouterImpl::Gpu(router) => Ok(Routing::Device(router.forward(&x.on_gpu(router.gpu())?)?)),
            RouterImpl::Portable(gate) => self.portable(&gate.forward(x)?.on_host()?),
        }
    }

    fn portable(&self, logits: &candle_core::Tensor) -> Result<Routing> {
        let config = &self.config;
        let scores = match config.gating {
            Gating::Sigmoid => candle_nn::ops::sigmoid(logits)?,
            Gating::Softmax => candle_nn::ops::softmax_last_dim(logits)?,
        };
        let bias = candle_core::Tensor::new(&self.bias[..], &Device::Cpu)?;
        let ranked = scores.broadcast_add(&bias)?.arg_sort_last_dim(false)?;
        let experts = ranked.narrow(1, 0, config.top_k)?.contiguous()?;
        let mut weights = scores.gather(&experts, 1)?;
        if config.normalize {
            weights = weights.broadcast_div(&(weights.sum_keepdim(D::Minus1)? + 1e-20)?)?;
        }
        let weights = (weights * f64::from(config.scale))?;
        Ok(Routing::Host(experts.flatten_all()?.to_vec1()?, weights.flatten_all()?.to_vec1()?))
    }
}
