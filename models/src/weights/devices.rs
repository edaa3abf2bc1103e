//! Chooses the GPUs that a model will use, and checks on just those the kernels that it needs.

use ruminate_kernels::check::{self, ExpertsShape, LatentShape, MatrixShape, ModelNeeds};
use ruminate_kernels::{Backend, Op};

use super::options::{LoadOptions, machine_memory};
use crate::checkpoint::{Checkpoint, MatrixRole, ModelSummary};
use crate::config::Config;
use crate::error::Result;
use crate::placement;

impl LoadOptions {
    /// The backend to load this checkpoint on. Fails if the model does not fit, or a GPU cannot be relied on.
    pub fn checked_backend(&self, checkpoint: &Checkpoint, backend: &Backend) -> Result<Backend> {
        if !backend.is_gpu() {
            return Ok(backend.clone());
        }
        let summary = checkpoint.summary();
        let chosen = self.choose_devices(&summary, backend)?;
        Ok(check::before_loading(chosen, &self.needs(checkpoint, &summary))?)
    }

    /// `backend` with just the GPUs that the model will use. Further cards are opened only if the first is too small.
    pub fn choose_devices(&self, summary: &ModelSummary, backend: &Backend) -> Result<Backend> {
        let sizes = self.sizes(summary, backend);
        let is_enough =
            placement::fits_on_cards(&sizes, &machine_memory(backend)?, self.for_placement(backend));
        let all = if is_enough { backend.clone() } else { backend.with_every_gpu() };
        let placement = self.place(summary, &all, &machine_memory(&all)?)?;
        let mut cards: Vec<usize> = placement.layers.iter().filter_map(|layer| layer.attention).collect();
        cards.dedup();
        Ok(all.with_only(&cards))
    }

    fn needs(&self, checkpoint: &Checkpoint, summary: &ModelSummary) -> ModelNeeds {
        let config = &checkpoint.config;
        let mut matrices: Vec<MatrixShape> = Vec::new();
        let mut experts = None;
        for (role, matrix) in summary.loaded_matrices() {
            let format = self.format(matrix.format, matrix.cols, role == MatrixRole::Head);
            let shape = MatrixShape { format, rows: matrix.rows, cols: matrix.cols };
            match role {
                _ if !format.fits(shape.cols) => {}
                MatrixRole::Expert { .. } => experts = experts.or(experts_shape(config, shape)),
                _ if matrices.iter().any(|known| (known.rows, known.cols) == (shape.rows, shape.cols)) => {}
                _ => matrices.push(shape),
            }
        }
        let is_hybrid = (0..config.num_hidden_layers).any(|layer| config.is_recurrent(layer));
        let is_needed = |op: &Op| match op {
            Op::Router => config.n_routed_experts > 0,
            Op::Indexer => summary.has_indexer(),
            Op::Delta => is_hybrid,
            Op::Streams => config.hc_mult > 0,
            _ => true,
        };
        let ops = Op::ALL.into_iter().filter(is_needed).collect();
        let latent = (config.kv_lora_rank > 0).then_some(LatentShape {
            rank: config.kv_lora_rank,
            plain: config.qk_nope_head_dim,
            rotated: config.qk_rope_head_dim,
            values: config.v_head_dim,
        });
        ModelNeeds {
            ops,
            formats: self.formats(summary),
            matrices,
            experts,
            latent,
            head_width: config.head_dim,
        }
    }
}

/// The experts' shape, if `matrix` is the gate of one or of all. A config that the file contradicts gives none, and
/// is refused when the weights load.
fn experts_shape(config: &Config, matrix: MatrixShape) -> Option<ExpertsShape> {
    let rows = match config.moe_intermediate_size {
        0 => config.intermediate_size,
        rows => rows,
    };
    let is_gate = matrix.cols == config.hidden_size && matrix.rows.is_multiple_of(rows);
    is_gate
        .then_some(ExpertsShape { gate: MatrixShape { rows, ..matrix }, top_k: config.num_experts_per_tok })
}
