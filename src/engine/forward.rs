//! All that the engine asks of a model.

use std::sync::Arc;

use ruminate_kernels::ops::Logits;
use ruminate_kernels::{Coordinates, DeviceHealth, FileWatcher, Matrix, StateSlots, Step, Tensor};
pub use ruminate_models::DraftChunk;
use ruminate_models::{KvCache, Model};

use super::config::EngineConfig;
use crate::cache::{PageId, SlotId};
use crate::images::ImageEncoder;
use crate::{Error, Result};

/// One sequence's part of a forward pass.
pub struct Chunk<'a> {
    pub tokens: Vec<u32>,
    pub coordinates: Vec<Coordinates>,
    /// The rows that stand for images' placeholders, each run with its offset in the tokens.
    pub features: Vec<(usize, Matrix)>,
    /// The position of the first token. The pages hold the KV of all earlier ones.
    pub start: usize,
    pub pages: &'a [PageId],
    /// The slots to read and write. There are none if the model has no recurrent state.
    pub state: StateSlots,
    /// How many of the last tokens want logits.
    pub outputs: usize,
    /// The sampling temperature. A GPU needs it to sum the logits that it does not send.
    pub temperature: f32,
}

/// A model with its KV cache. The engine decides what each page, and each slot for recurrent state, holds.
pub trait Forward {
    /// Writes each chunk's KV into its pages, and gives the logits of the outputs.
    ///
    /// A pass writes nothing before a chunk's start, and no slot that it reads. So one that fails can be run again.
    fn forward(&mut self, chunks: &[Chunk]) -> Result<Vec<Logits>>;

    /// Whether `forward` keeps each token's hidden state for `draft`, which must then end every step.
    fn has_draft_layer(&self) -> bool;

    /// Writes the draft layer's KV for each chunk, and gives the chain of tokens that each asks for.
    ///
    /// A chunk names its hidden states by row. The rows are the tokens of the passes that have succeeded since the
    /// last call, in order. The call frees them all, even if it fails or has no chunks.
    fn draft(&mut self, chunks: &[DraftChunk]) -> Result<Vec<Vec<u32>>>;

    /// `None` if the model reads text only.
    fn image_encoder(&mut self) -> Option<&mut ImageEncoder> {
        None
    }

    /// Copies a page's first `tokens` tokens to another page.
    fn copy_page(&mut self, from: PageId, to: PageId, tokens: usize) -> Result<()>;

    /// The stored form of a page's first `tokens` tokens.
    fn export_page(&self, page: PageId, tokens: usize) -> Result<Vec<u8>>;

    fn import_page(&mut self, page: PageId, tokens: usize, bytes: &[u8]) -> Result<()>;

    /// The stored form of a slot's recurrent state.
    fn export_state(&self, slot: SlotId) -> Result<Vec<u8>>;

    fn import_state(&mut self, slot: SlotId, bytes: &[u8]) -> Result<()>;
}

/// The real [`Forward`]. The tests have a fake one.
pub struct LoadedModel {
    model: Model,
    cache: KvCache,
    images: Option<ImageEncoder>,
    /// One tensor for each pass of this step, on the model's device. None outlives the step: on a GPU, like steps
    /// must get the same buffers to be replayed as a graph.
    hidden_states: Vec<Tensor>,
    files: Arc<FileWatcher>,
    devices: DeviceWatcher,
}

/// Tells whether one of a model's GPUs has been lost.
#[derive(Default)]
pub struct DeviceWatcher(Vec<DeviceHealth>);

impl DeviceWatcher {
    pub fn of(model: &Model) -> Self {
        Self(model.devices().iter().map(|device| device.backend.health()).collect())
    }

    pub fn check(&self) -> Result<()> {
        self.0
            .iter()
            .find_map(DeviceHealth::failure)
            .map_or(Ok(()), |cause| Err(Error::DeviceLost(cause.into())))
    }
}

impl LoadedModel {
    pub fn new(
        model: Model,
        images: Option<ImageEncoder>,
        files: Arc<FileWatcher>,
        config: EngineConfig,
    ) -> Result<Self> {
        let cache = model.new_cache(config.pages, config.state_slots).map_err(Error::load)?;
        Ok(Self {
            devices: DeviceWatcher::of(&model),
            model,
            cache,
            images,
            hidden_states: Vec::new(),
            files,
        })
    }
}

impl Forward for LoadedModel {
    fn forward(&mut self, chunks: &[Chunk]) -> Result<Vec<Logits>> {
        let mut step = Step::default();
        let mut temperatures = Vec::new();
        for chunk in chunks {
            step.push(&chunk.tokens, chunk.start, chunk.pages, chunk.outputs);
            step.set_coordinates(&chunk.coordinates);
            for (first, features) in &chunk.features {
                step.set_features(*first, features.clone());
            }
            step.carry_state(chunk.state.clone());
            temperatures.resize(step.outputs().len(), chunk.temperature);
        }
        // The scheduler commits nothing of a pass that fails, so changed weights reach no reply and no page.
        let result = self.files.read(|| self.model.run(&step, &temperatures, &mut self.cache));
        self.devices.check()?;
        let (logits, hidden_states) = result.map_err(Error::model_changed)?.map_err(Error::compute)?;
        self.hidden_states.extend(hidden_states);
        Ok(logits)
    }

    fn has_draft_layer(&self) -> bool {
        self.model.has_draft_layer()
    }

    fn draft(&mut self, chunks: &[DraftChunk]) -> Result<Vec<Vec<u32>>> {
        let hidden_states = std::mem::take(&mut self.hidden_states);
        if chunks.is_empty() {
            return Ok(Vec::new());
        }
        self.model.draft(&hidden_states, chunks, &mut self.cache, argmax).map_err(Error::compute)
    }

    fn image_encoder(&mut self) -> Option<&mut ImageEncoder> {
        self.images.as_mut()
    }

    fn copy_page(&mut self, from: PageId, to: PageId, tokens: usize) -> Result<()> {
        self.cache.copy_page(from, to, tokens).map_err(Error::compute)
    }

    fn export_page(&self, page: PageId, tokens: usize) -> Result<Vec<u8>> {
        self.cache.export(page, tokens).map_err(Error::compute)
    }

    fn import_page(&mut self, page: PageId, tokens: usize, bytes: &[u8]) -> Result<()> {
        self.cache.import(page, tokens, bytes).map_err(Error::compute)
    }

    fn export_state(&self, slot: SlotId) -> Result<Vec<u8>> {
        self.cache.export_state(slot).map_err(Error::compute)
    }

    fn import_state(&mut self, slot: SlotId, bytes: &[u8]) -> Result<()> {
        self.cache.import_state(slot, bytes).map_err(Error::compute)
    }
}

/// Drafts are greedy at any temperature: no other guess is as often what the sampler draws.
fn argmax(logits: &[f32]) -> u32 {
    let mut best = (0, f32::NEG_INFINITY);
    for (token, &logit) in (0..).zip(logits) {
        if logit > best.1 {
            best = (token, logit);
        }
    }
    best.0
}
