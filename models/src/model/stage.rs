//! A pipeline stage: a run of layers on one device, with their part of the cache.
//!
//! Page numbers are the same on every device. The residual stream comes to the next stage through the host, as an op
//! fetches its input from wherever it is.

use std::ops::Range;

use ruminate_kernels::ops::{Rope, Selection, Streams};
use ruminate_kernels::{Backend, Step, StepMetadata};

use crate::arch;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::kv_cache::{KvCache, KvLayout};
use crate::layers::{Block, ForwardContext, Residual};
use crate::weights::Weights;

pub struct PipelineStage {
    pub backend: Backend,
    /// The stage's share of a page.
    pub page_bytes: usize,
    /// The stage's share of a slot of recurrent state.
    pub state_bytes: usize,
    /// The op for a model with several residual streams. The first stage makes them, and the last merges them.
    pub streams: Option<Streams>,
    rope: Option<Rope>,
    layers: Vec<Block>,
}

impl PipelineStage {
    pub fn load(
        checkpoint: &Checkpoint,
        root: &Weights,
        backend: &Backend,
        layers: Range<usize>,
        layout: &mut KvLayout,
    ) -> Result<Self> {
        let architecture = arch::of(checkpoint);
        let config = &checkpoint.config;
        let rope = architecture.rotary.map(|rotary| rotary(checkpoint).build(config, backend)).transpose();
        let rope = rope.map_err(|cause| Error::at(&checkpoint.place, cause))?;
        let streams = (config.hc_mult > 0).then(|| Streams::new(backend, config.hc_mult)).transpose()?;
        let earlier_state_bytes = layout.state_bytes();
        let earlier_page_bytes = layout.page_bytes(backend);
        let layers =
            layers.map(|layer| (architecture.block)(&root.layer(layer), layout)).collect::<Result<_>>()?;
        layout.place_on(backend);
        backend.synchronize()?;
        Ok(Self {
            backend: backend.clone(),
            page_bytes: layout.page_bytes(backend) - earlier_page_bytes,
            state_bytes: layout.state_bytes() - earlier_state_bytes,
            streams,
            rope,
            layers,
        })
    }

    /// Runs a layer that is not the stage's own on the stage's device, in a step of its own.
    pub fn run_extra_layer<T>(
        &self,
        step: &Step,
        cache: &mut KvCache,
        layer: impl FnOnce(&mut ForwardContext) -> candle_core::Result<T>,
    ) -> Result<T> {
        let step = &StepMetadata::new(&self.backend, step)?;
        let angles = self.rope.as_ref().map(|rope| rope.angles(step));
        Ok(layer(&mut ForwardContext { step, angles, cache, selection: None })?)
    }

    /// Takes the tokens that the last indexer of the stages before chose, and gives those for the stages after.
    pub fn forward(
        &self,
        step: &StepMetadata,
        cache: &mut KvCache,
        residual: &mut Residual,
        selection: Option<Selection>,
    ) -> Result<Option<Selection>> {
        let selection = selection.map(|selection| selection.moved_to(step)).transpose()?;
        let angles = self.rope.as_ref().map(|rope| rope.angles(step));
        let mut pass = ForwardContext { step, angles, cache, selection };
        for layer in &self.layers {
            layer.forward(residual, &mut pass)?;
        }
        Ok(pass.selection)
    }
}
