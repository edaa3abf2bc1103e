//! The choice of each token's experts.

use std::sync::Arc;

use candle_core::{D, Device, Result, Tensor};

use super::linear::Linear;
use crate::backend::{Backend, Body, Op};
use crate::cpu::{Cpu, on_host, with_view};
use crate::format::Format;
use crate::matrix::Matrix;
use crate::routing::{Gating, RouterConfig};

/// Each token's experts and their weights, both `[tokens, top_k]`.
pub struct Routing {
    pub(crate) experts: Tensor,
    pub(crate) weights: Tensor,
}

impl Routing {
    pub(crate) fn to_host(&self) -> Result<(Vec<u32>, Vec<f32>)> {
        Ok((self.experts.flatten_all()?.to_vec1()?, self.weights.flatten_all()?.to_vec1()?))
    }
}

/// Picks the experts with the highest `score + bias`, and weighs them by score alone.
pub struct Router {
    gate: Linear,
    bias: Tensor,
    config: RouterConfig,
    cpu: Option<Arc<Cpu>>,
}

impl Router {
    pub fn new(
        backend: &Backend,
        gate: &Matrix,
        bias: Option<Vec<f32>>,
        config: RouterConfig,
    ) -> Result<Self> {
        Ok(Self {
            // Always f32: a rounded score would pick other experts.
            gate: Linear::new(backend, backend.convert(gate, Format::F32)?)?,
            bias: Tensor::new(bias.unwrap_or_else(|| vec![0.0; gate.rows()]), &backend.device)?,
            config,
            cpu: (backend.body(Op::Router) == Body::Cpu).then(|| backend.cpu.clone()),
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Routing> {
        let logits = self.gate.forward(x)?;
        let config = &self.config;
        if let Some(cpu) = &self.cpu {
            let bias = self.bias.to_vec1()?;
            let dims = (x.dim(0)?, config.top_k);
            let (experts, weights) = with_view(&logits, |logits| cpu.route(logits, &bias, config))?;
            return Ok(Routing {
                experts: Tensor::from_vec(experts, dims, &Device::Cpu)?,
                weights: on_host(weights, dims)?,
            });
        }
        let scores = match config.gating {
            Gating::Sigmoid => candle_nn::ops::sigmoid(&logits)?,
            Gating::Softmax => candle_nn::ops::softmax_last_dim(&logits)?,
        };
        let ranked = scores.broadcast_add(&self.bias)?.arg_sort_last_dim(false)?;
        // A NaN can sort the kernel's padding to the front, which must not become an expert's index.
        let experts = ranked.narrow(1, 0, config.top_k)?.minimum(self.bias.elem_count() as u32 - 1)?;
        let mut weights = scores.gather(&experts, 1)?;
        if config.normalize {
            weights = weights.broadcast_div(&(weights.sum_keepdim(D::Minus1)? + 1e-20)?)?;
        }
        Ok(Routing { experts, weights: (weights * f64::from(config.scale))? })
    }
}
