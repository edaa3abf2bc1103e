//! Gated MLPs: a stack of routed ones, or one that every token goes through.

use std::sync::Arc;

use candle_core::{Device, Result, bail};

use super::router::Routing;
use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{Cpu, Panels, on_host, with_view, with_views};
use crate::format::Format;
use crate::gpu::{DeviceExperts, DeviceLinear, DeviceMlp};
use crate::ops::linear::{Linear, product};
use crate::storage::Tensor;
use crate::weights::Matrix;

/// With this many tokens for each expert, a step sends host experts to the GPU and computes there. At 12 GB/s,
/// sending a weight of 4.5 bits takes as long as a desktop CPU needs for about this many multiplications by it.
const STREAMING_TOKENS: usize = 32;
/// The limit of an MLP that has none: finite, as a GPU's fast maths may assume that all values are.
const NO_LIMIT: f32 = f32::MAX;

/// The gate, up and down weights in host memory, in that order.
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum HostExperts {
    Cpu(Arc<Cpu>, [Panels; 3]),
    Portable([Vec<Matrix>; 3]),
}

impl HostExperts {
    fn new(backend: &Backend, [gate, up, down]: [Vec<Matrix>; 3]) -> Result<Self> {
        if backend.implementation(Op::Experts) == Implementation::Portable {
            return Ok(Self::Portable([gate, up, down]));
        }
        Ok(Self::Cpu(
            backend.cpu.clone(),
            [backend.panels(gate)?, backend.panels(up)?, backend.panels(down)?],
        ))
    }

    fn forward(
        &self,
        x: &Tensor,
        experts: &[u32],
        weights: &[f32],
        limit: f32,
    ) -> Result<candle_core::Tensor> {
        let x = x.on_host()?;
        match self {
            Self::Cpu(cpu, panels) => on_host(
                with_view(&x, |x| cpu.experts(panels.each_ref(), x, experts, weights, limit))?,
                x.shape(),
            ),
            Self::Portable(stacks) => portable(stacks, &x, experts, weights, limit),
        }
    }

    fn add(&self, x: &candle_core::Tensor, update: &candle_core::Tensor) -> Result<candle_core::Tensor> {
        match self {
            Self::Cpu(cpu, _) => on_host(with_views(x, update, |x, update| cpu.add(x, update))?, x.shape()),
            Self::Portable(_) => x + update,
        }
    }
}

fn portable(
    [gate, up, down]: &[Vec<Matrix>; 3],
    x: &candle_core::Tensor,
    experts: &[u32],
    weights: &[f32],
    limit: f32,
) -> Result<candle_core::Tensor> {
    use candle_core::Tensor;
    let per_token = experts.len() / x.dim(0)?;
    let mut y = x.zeros_like()?;
    for expert in 0..gate.len() {
        let pairs: Vec<_> = (0..experts.len()).filter(|&pair| experts[pair] as usize == expert).collect();
        if pairs.is_empty() {
            continue;
        }
        let tokens = Tensor::from_iter(pairs.iter().map(|pair| (pair / per_token) as u32), &Device::Cpu)?;
        let weights =
            Tensor::from_iter(pairs.iter().map(|&pair| weights[pair]), &Device::Cpu)?.unsqueeze(1)?;
        let x = x.contiguous()?.index_select(&tokens, 0)?;
        let gates = product(&x, &gate[expert])?.minimum(limit)?;
        let hidden = (gates.silu()? * product(&x, &up[expert])?.clamp(-limit, limit)?)?;
        y = y.index_add(&tokens, &product(&hidden, &down[expert])?.broadcast_mul(&weights)?, 0)?;
    }
    Ok(y)
}

enum ExpertsImpl {
    Host(HostExperts),
    /// Experts in host memory beside a GPU, which takes over the long steps.
    Offloaded {
        host: HostExperts,
        is_exact: bool,
    },
    Gpu(DeviceExperts),
}

/// For each token, the weighted sum of its experts' `down(silu(gate x) * up x)`.
pub struct Experts {
    weights: ExpertsImpl,
    limit: f32,
}

impl Experts {
    pub fn new(backend: &Backend, stacks: [Vec<Matrix>; 3]) -> Result<Self> {
        let weights = match backend.implementation(Op::Experts) {
            Implementation::Gpu(gpu) => ExpertsImpl::Gpu(DeviceExperts::new(gpu, &stacks, backend.exact)?),
            Implementation::Cpu | Implementation::Portable => {
                ExpertsImpl::Host(HostExperts::new(backend, stacks)?)
            }
        };
        Ok(Self { weights, limit: NO_LIMIT })
    }

    /// Keeps the weights in host memory, whatever the backend.
    pub fn offloaded(backend: &Backend, stacks: [Vec<Matrix>; 3]) -> Result<Self> {
        let host = HostExperts::new(backend, stacks)?;
        let weights = match backend.implementation(Op::Experts) {
            Implementation::Gpu(_) => ExpertsImpl::Offloaded { host, is_exact: backend.exact },
            Implementation::Cpu | Implementation::Portable => ExpertsImpl::Host(host),
        };
        Ok(Self { weights, limit: NO_LIMIT })
    }

    /// If there is a limit, computes `silu(min(gate x, limit)) * clamp(up x, -limit, limit)`.
    pub fn with_limit(self, limit: Option<f32>) -> Self {
        Self { limit: limit.unwrap_or(NO_LIMIT), ..self }
    }

    /// Maps `[tokens, width]` to the same, and adds the shared expert's result.
    pub(super) fn forward(&self, x: &Tensor, routing: Routing, shared: Option<&GatedMlp>) -> Result<Tensor> {
        let shared_on_device = shared.and_then(GatedMlp::on_device);
        let is_all_on_device = shared.is_some() == shared_on_device.is_some();
        match (&self.weights, routing) {
            (ExpertsImpl::Gpu(experts), Routing::Device(routing)) if is_all_on_device => {
                Ok(experts.forward(&x.on_gpu(experts.gpu())?, &routing, shared_on_device, self.limit)?.into())
            }
            (ExpertsImpl::Gpu(_), _) => {
                bail!("experts on a GPU need their router and their shared expert there too")
            }
            (
                ExpertsImpl::Offloaded { host: HostExperts::Cpu(cpu, panels), is_exact },
                Routing::Device(routing),
            ) if is_all_on_device
                && routing.is_grouped()
                && routing.pairs() >= STREAMING_TOKENS * panels[0].count =>
            {
                let x = x.on_gpu(routing.gpu())?;
                Ok(DeviceExperts::stream(cpu, panels, &x, &routing, shared_on_device, self.limit, *is_exact)?
                    .into())
            }
            (ExpertsImpl::Host(host) | ExpertsImpl::Offloaded { host, .. }, routing) => {
                let shared = shared.map(|shared| shared.forward(x)).transpose()?;
                let (experts, weights) = routing.into_host()?;
                let routed = host.forward(x, &experts, &weights, self.limit)?;
                match shared {
                    Some(shared) => Ok(host.add(&routed, &shared.on_host()?)?.into()),
                    None => Ok(routed.into()),
                }
            }
        }
    }
}

#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum MlpImpl {
    /// One expert that every token goes to.
    Host {
        weights: HostExperts,
        limit: f32,
        output_gate: Option<Linear>,
    },
    Gpu(DeviceMlp),
}

/// `down(silu(gate x) * up x)`
pub struct GatedMlp(MlpImpl);

impl GatedMlp {
    pub fn new(backend: &Backend, weights: [Matrix; 3]) -> Result<Self> {
        Ok(Self(match backend.implementation(Op::Experts) {
            Implementation::Gpu(gpu) => MlpImpl::Gpu(DeviceMlp::new(gpu, &weights, backend.exact)?),
            Implementation::Cpu | Implementation::Portable => {
                let weights = HostExperts::new(backend, weights.map(|weight| vec![weight]))?;
                MlpImpl::Host { weights, limit: NO_LIMIT, output_gate: None }
            }
        }))
    }

    /// As [`Experts::with_limit`].
    pub fn with_limit(mut self, new_limit: Option<f32>) -> Self {
        let (MlpImpl::Host { limit, .. } | MlpImpl::Gpu(DeviceMlp { limit, .. })) = &mut self.0;
        *limit = new_limit.unwrap_or(NO_LIMIT);
        self
    }

    /// Scales the output by `sigmoid(gate x)`, where `gate` has one row, as Qwen3.5's shared expert does.
    pub fn with_output_gate(mut self, backend: &Backend, gate: &Matrix) -> Result<Self> {
        if gate.rows() != 1 {
            bail!("the gate on an MLP's output has one row, not {}", gate.rows());
        }
        let gate = backend.convert(gate, Format::F32)?;
        match &mut self.0 {
            MlpImpl::Host { output_gate, .. } => *output_gate = Some(Linear::new(&backend.host(), gate)?),
            MlpImpl::Gpu(mlp) => mlp.output_gate = Some(DeviceLinear::new(mlp.gpu(), &[gate], None, true)?),
        }
        Ok(self)
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let tokens = x.dim(0)?;
        Ok(match &self.0 {
            MlpImpl::Host { weights, limit, output_gate } => {
                let scales = match output_gate {
                    Some(gate) => {
                        gate.forward(x)?.to_vec()?.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect()
                    }
                    None => vec![1.0; tokens],
                };
                weights.forward(x, &vec![0; tokens], &scales, *limit)?.into()
            }
            MlpImpl::Gpu(mlp) => mlp.start(&x.on_gpu(mlp.gpu())?)?.finish()?.into(),
        })
    }

    fn on_device(&self) -> Option<&DeviceMlp> {
        match &self.0 {
            MlpImpl::Gpu(mlp) => Some(mlp),
            MlpImpl::Host { .. } => None,
        }
    }
}
