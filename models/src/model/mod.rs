//! The decoder that every architecture shares: an embedding, a stack of blocks, and a head.

mod draft;
mod shortlist;
mod stage;

use std::ops::Range;

use ruminate_kernels::ops::{Embedding, Linear, Logits, Norm};
use ruminate_kernels::{Backend, OwnerId, Step, StepMetadata, Tensor, run_pass};

pub use draft::DraftChunk;

use self::stage::PipelineStage;
use crate::arch;
use crate::checkpoint::{Checkpoint, DraftLayerUse};
use crate::error::{Error, Result};
use crate::kv_cache::{KvCache, KvLayout};
use crate::layers::{DraftLayer, Residual};
use crate::progress::LoadObserver;
use crate::weights::{LoadOptions, Loader, QuantizedCopy, Weights};

/// A device in use, with its part of the cache.
#[derive(Clone, Copy)]
pub struct DeviceShare<'a> {
    pub backend: &'a Backend,
    /// The device's share of a page, which is zero on a device that has only recurrent layers.
    pub page_bytes: usize,
    /// The device's share of a slot of recurrent state.
    pub state_bytes: usize,
}

pub struct Model {
    id: OwnerId,
    embed_tokens: Embedding,
    stages: Vec<PipelineStage>,
    norm: Norm,
    lm_head: Linear,
    draft_layer: Option<DraftLayer>,
    layout: KvLayout,
    /// The last stage's device, which has the head too.
    backend: Backend,
    vocab_size: usize,
}

impl Model {
    /// The weights are on their device when this returns, so another thread may use them straight away.
    pub fn load(checkpoint: &Checkpoint, backend: &Backend, options: LoadOptions) -> Result<Self> {
        Self::load_with(checkpoint, backend, options, None, &LoadObserver::default())
    }

    /// As [`Self::load`], with the quantised weights read from `copy` or else kept there.
    pub fn load_with(
        checkpoint: &Checkpoint,
        backend: &Backend,
        options: LoadOptions,
        copy: Option<&QuantizedCopy>,
        observer: &LoadObserver,
    ) -> Result<Self> {
        let config = &checkpoint.config;
        let loader = Loader::new(checkpoint, backend, options, copy, observer)?;
        let root = Weights::root(&loader);
        let mut layout = KvLayout::default();
        let load_stage =
            |(device, layers)| PipelineStage::load(checkpoint, &root, device, layers, &mut layout);
        let table = root.stored("model.embed_tokens", config.vocab_size, config.hidden_size)?;
        let head = if checkpoint.is_tied() { "model.embed_tokens" } else { "lm_head" };
        // The plan counts the draft layer, which goes with the last stage.
        let without_draft_layer = |(device, layers): (_, Range<usize>)| {
            (device, layers.start..layers.end.min(config.num_hidden_layers))
        };
        let stages = loader
            .stages()
            .into_iter()
            .map(without_draft_layer)
            .map(load_stage)
            .collect::<Result<Vec<_>>>()?;
        let mut model = Self {
            id: OwnerId::unique(),
            embed_tokens: Embedding::new(&stages[0].backend, table),
            stages,
            norm: root.norm("model.norm", config.hidden_size)?,
            lm_head: root.head(head)?,
            draft_layer: None,
            layout,
            backend: root.backend().clone(),
            vocab_size: config.vocab_size,
        };
        if checkpoint.draft_layer() != DraftLayerUse::Skipped {
            let added = model.add_draft_layer(checkpoint, &root);
            added.or_else(|error| checkpoint.draft_layer().tolerate(error))?;
        }
        model.backend.synchronize()?;
        loader.quantizer.save_copy(checkpoint);
        Ok(model)
    }

    /// The layer's block is one more of the architecture's own. If this fails, the model is as it was.
    fn add_draft_layer(&mut self, checkpoint: &Checkpoint, root: &Weights) -> Result<()> {
        let weights = root.layer(checkpoint.config.num_hidden_layers);
        let mut layout = self.layout.clone();
        layout.begin_draft_rows();
        let block = (arch::of(checkpoint).block)(&weights, &mut layout)?;
        self.draft_layer = Some(DraftLayer::load(&weights, block)?);
        let last = self.stages.len() - 1;
        self.stages[last].page_bytes += layout.page_bytes(&self.backend) - self.page_bytes();
        self.layout = layout;
        Ok(())
    }

    pub fn has_draft_layer(&self) -> bool {
        self.draft_layer.is_some()
    }

    /// The length of a row of logits, which may exceed the tokenizer's vocabulary.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn page_bytes(&self) -> usize {
        self.layout.page_bytes(&self.backend)
    }

    /// The size of one slot of recurrent state over all layers, which is zero unless the model is a hybrid.
    pub fn state_bytes(&self) -> usize {
        self.layout.state_bytes()
    }

    pub fn devices(&self) -> Vec<DeviceShare<'_>> {
        let shares = self.stages.iter().map(|stage| DeviceShare {
            backend: &stage.backend,
            page_bytes: stage.page_bytes,
            state_bytes: stage.state_bytes,
        });
        shares.collect()
    }

    pub fn new_cache(&self, pages: usize, state_slots: usize) -> Result<KvCache> {
        self.layout.allocate(&self.backend, pages, state_slots)
    }

    /// Writes the step's tokens into `cache`, and gives the logits of its outputs, row after row.
    pub fn forward(&self, step: &Step, cache: &mut KvCache) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        for mut row in self.run(step, &[], cache)?.0 {
            all.extend_from_slice(row.whole()?);
        }
        Ok(all)
    }

    /// As [`Self::forward`], with each row of logits apart. Given each output's temperature, a GPU sends only a row's
    /// best logits at first.
    ///
    /// A model with a draft layer also gives its hidden states after the final norm, for [`Self::draft`]. They are
    /// `[tokens, width]`, and stay on the last stage's device.
    pub fn run(
        &self,
        step: &Step,
        temperatures: &[f32],
        cache: &mut KvCache,
    ) -> Result<(Vec<Logits>, Option<Tensor>)> {
        self.check_state_slots(step)?;
        let prepare =
            |stage: &PipelineStage| StepMetadata::with_temperatures(&stage.backend, step, temperatures);
        let prepared = self.stages.iter().map(prepare).collect::<Result<Vec<_>, _>>()?;
        let embeddings = self.embed_tokens.forward_step(step)?;
        let cache_id = cache.id;
        let pass = || self.pass(&embeddings, &prepared, step.outputs(), cache);
        let mut outputs = run_pass(&prepared[0], [self.id, cache_id], &embeddings, pass)?;
        if step.outputs().is_empty() {
            // No read-back follows, and the engine must not queue work that it can no longer interrupt.
            self.backend.synchronize()?;
            return Ok((Vec::new(), outputs.pop()));
        }
        let logits = Logits::rows(&outputs.remove(0), &prepared[prepared.len() - 1])?;
        Ok((logits, outputs.pop()))
    }

    /// Gives the logits of the `outputs` if there are any, and then the hidden states if there is a draft layer.
    fn pass(
        &self,
        embeddings: &Tensor,
        prepared: &[StepMetadata],
        outputs: &[u32],
        cache: &mut KvCache,
    ) -> Result<Vec<Tensor>> {
        let mut residual = Residual::new(embeddings.clone());
        if let Some(streams) = &self.stages[0].streams {
            residual.spread(streams)?;
        }
        let mut selection = None;
        for (stage, step) in self.stages.iter().zip(prepared) {
            selection = stage.forward(step, cache, &mut residual, selection)?;
        }
        if let Some(streams) = &self.last_stage().streams {
            residual.merge(streams)?;
        }
        let hidden_states = self.has_draft_layer().then(|| residual.normed(&self.norm)).transpose()?;
        if outputs.is_empty() {
            return Ok(Vec::from_iter(hidden_states));
        }
        let logits = self.lm_head.forward(&residual.select(outputs)?.normed(&self.norm)?)?;
        Ok([logits].into_iter().chain(hidden_states).collect())
    }

    fn check_state_slots(&self, step: &Step) -> Result<()> {
        if self.state_bytes() > 0
            && let Some(start) = step.start_without_state()
        {
            return Err(Error::Compute(format!(
                "a sequence resumes at token {start} without its recurrent state; give it the slot that was saved \
                 there, or start it at token 0"
            )));
        }
        Ok(())
    }

    fn last_stage(&self) -> &PipelineStage {
        &self.stages[self.stages.len() - 1]
    }
}
