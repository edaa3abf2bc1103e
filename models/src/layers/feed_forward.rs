//! The second half of a block: one gated MLP, or a mixture of them.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{GatedMlp, Gating, Mixture, Router, RouterConfig};

use crate::error;
use crate::weights::{MixtureNames, Weights};

pub enum FeedForward {
    Dense(Box<GatedMlp>),
    Mixture(Box<Mixture>),
}

impl FeedForward {
    pub fn dense(w: &Weights) -> error::Result<Self> {
        Ok(Self::Dense(Box::new(w.gated_mlp("mlp", w.config().intermediate_size)?)))
    }

    /// GLM's layout: the first layers are dense, and the rest have routed experts and a shared one.
    pub fn glm(w: &Weights) -> error::Result<Self> {
        let c = w.config();
        let listed = c.mlp_layer_types.as_ref().and_then(|kinds| kinds.get(w.index()));
        let is_dense = match listed {
            Some(kind) => kind == "dense",
            None => w.index() < c.first_k_dense_replace.unwrap_or(1),
        };
        if is_dense {
            return Self::dense(w);
        }
        Self::mixture(w, &MixtureNames::DEFAULT, c.moe_intermediate_size, c.norm_topk_prob.unwrap_or(true))
    }

    pub fn mixture(w: &Weights, names: &MixtureNames, hidden: usize, normalize: bool) -> error::Result<Self> {
        let count = w.config().n_shared_experts;
        let shared = (count > 0).then(|| w.gated_mlp("mlp.shared_experts", hidden * count)).transpose()?;
        Self::routed(w, names, hidden, normalize, shared)
    }

    /// A mixture with the default tensor names, and this shared expert.
    pub fn with_shared_expert(w: &Weights, shared: GatedMlp) -> error::Result<Self> {
        Self::routed(w, &MixtureNames::DEFAULT, w.config().moe_intermediate_size, true, Some(shared))
    }

    fn routed(
        w: &Weights,
        names: &MixtureNames,
        hidden: usize,
        normalize: bool,
        shared: Option<GatedMlp>,
    ) -> error::Result<Self> {
        let c = w.config();
        let bias = w.has(names.bias).then(|| w.vector(names.bias, c.n_routed_experts)).transpose()?;
        // GLM-4.7-Flash's files do not name their scoring function; a router with a bias uses the sigmoid.
        let sigmoid = c.scoring_func.as_ref().map_or(bias.is_some(), |name| name == "sigmoid");
        let config = RouterConfig {
            gating: if sigmoid { Gating::Sigmoid } else { Gating::Softmax },
            top_k: c.num_experts_per_tok,
            normalize,
            scale: c.routed_scaling_factor.unwrap_or(1.0),
        };
        let gate = w.stored(names.gate, c.n_routed_experts, c.hidden_size)?;
        let router = Router::new(w.backend(), &gate, bias, config)?;
        Ok(Self::Mixture(Box::new(Mixture::new(router, w.experts(names, hidden)?, shared))))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => mlp.forward(x),
            Self::Mixture(mixture) => mixture.forward(x),
        }
    }
}
