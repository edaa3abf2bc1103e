//! Gated MLPs: a stack of routed ones, or one that every token goes through.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::linear::{Linear, product};
use super::router::Routing;
use crate::backend::{Backend, Body, Op};
use crate::cpu::{Cpu, Panels, on_host, with_view};
use crate::gpu::DeviceStack;
use crate::matrix::Matrix;

/// Gate, up and down, in that order.
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Stacks {
    Cpu(Arc<Cpu>, [Panels; 3]),
    Gpu([DeviceStack; 3]),
    Portable([Vec<Matrix>; 3]),
}

/// For each token, the weighted sum of its experts' `down(silu(gate x) * up x)`.
pub struct Experts(Stacks);

impl Experts {
    /// With a CPU backend the experts run there, wherever their input is.
    pub fn new(backend: &Backend, stacks: [Vec<Matrix>; 3]) -> Result<Self> {
        let has_kernel = stacks.iter().all(|stack| DeviceStack::accepts(&stack[0]));
        Ok(Self(match backend.body(Op::Experts) {
            Body::Cpu => Stacks::Cpu(backend.cpu.clone(), each(stacks, |stack| backend.panels(stack))?),
            Body::Gpu if has_kernel => Stacks::Gpu(each(stacks, |stack| DeviceStack::new(backend, &stack))?),
            Body::Gpu | Body::Portable => Stacks::Portable(stacks),
        }))
    }

    /// Maps `[tokens, width]` to the same.
    pub fn forward(&self, x: &Tensor, routing: &Routing) -> Result<Tensor> {
        match &self.0 {
            Stacks::Cpu(cpu, panels) => {
                let (experts, weights) = routing.to_host()?;
                let y = with_view(&x.to_device(&Device::Cpu)?, |x| {
                    cpu.experts(panels.each_ref(), x, &experts, &weights)
                })?;
                on_host(y, x.shape())?.to_device(x.device())
            }
            Stacks::Gpu([gate, up, down]) => {
                let x = x.unsqueeze(1)?;
                let experts = &routing.experts;
                let hidden = (gate.forward(&x, experts)?.silu()? * up.forward(&x, experts)?)?;
                down.forward(&hidden, experts)?.broadcast_mul(&routing.weights.unsqueeze(2)?)?.sum(1)
            }
            Stacks::Portable(stacks) => portable(stacks, x, routing),
        }
    }
}

fn portable([gate, up, down]: &[Vec<Matrix>; 3], x: &Tensor, routing: &Routing) -> Result<Tensor> {
    let (experts, weights) = routing.to_host()?;
    let per_token = routing.experts.dim(1)?;
    let mut y = x.zeros_like()?;
    for expert in 0..gate.len() {
        let pairs: Vec<_> = (0..experts.len()).filter(|&pair| experts[pair] as usize == expert).collect();
        if pairs.is_empty() {
            continue;
        }
        let tokens = Tensor::from_iter(pairs.iter().map(|pair| (pair / per_token) as u32), x.device())?;
        let weights = Tensor::from_iter(pairs.iter().map(|&pair| weights[pair]), x.device())?.unsqueeze(1)?;
        let x = x.index_select(&tokens, 0)?;
        let hidden = (product(&x, &gate[expert])?.silu()? * product(&x, &up[expert])?)?;
        y = y.index_add(&tokens, &product(&hidden, &down[expert])?.broadcast_mul(&weights)?, 0)?;
    }
    Ok(y)
}

enum Dense {
    /// On the CPU it is one expert that every token goes to.
    Fused(Arc<Cpu>, [Panels; 3]),
    Separate([Linear; 3]),
}

/// `down(silu(gate x) * up x)`
pub struct GatedMlp(Dense);

impl GatedMlp {
    pub fn new(backend: &Backend, weights: [Matrix; 3]) -> Result<Self> {
        Ok(Self(match backend.body(Op::Experts) {
            Body::Cpu => {
                Dense::Fused(backend.cpu.clone(), each(weights, |weight| backend.panels(vec![weight]))?)
            }
            Body::Gpu | Body::Portable => {
                Dense::Separate(each(weights, |weight| Linear::new(backend, weight))?)
            }
        }))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Dense::Fused(cpu, panels) => {
                let y = with_view(x, |x| {
                    cpu.experts(panels.each_ref(), x, &vec![0; x.rows], &vec![1.0; x.rows])
                })?;
                on_host(y, x.shape())
            }
            Dense::Separate([gate, up, down]) => down.forward(&(gate.forward(x)?.silu()? * up.forward(x)?)?),
        }
    }
}

fn each<A, B>([gate, up, down]: [A; 3], load: impl Fn(A) -> Result<B>) -> Result<[B; 3]> {
    Ok([load(gate)?, load(up)?, load(down)?])
}
