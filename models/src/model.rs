//! The decoder that every architecture shares: an embedding, a stack of blocks, and a head.

use ruminate_kernels::ops::{Embedding, Linear, RmsNorm, Rope};
use ruminate_kernels::{Backend, PreparedStep, Step};

use crate::arch;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::kv_cache::{KvCache, KvLayout};
use crate::layers::{Block, Pass, Residual};
use crate::load_options::LoadOptions;
use crate::weights::{Loader, Weights};

pub struct Model {
    embed_tokens: Embedding,
    rope: Rope,
    layers: Vec<Block>,
    norm: RmsNorm,
    lm_head: Linear,
    layout: KvLayout,
    backend: Backend,
    vocab_size: usize,
}

impl Model {
    /// The weights are on their device when this returns, so another thread may use them straight away.
    pub fn load(checkpoint: &Checkpoint, backend: &Backend, options: LoadOptions) -> Result<Self> {
        let config = &checkpoint.config;
        let architecture = arch::of(checkpoint);
        let loader = Loader::new(checkpoint, backend, options)?;
        let root = Weights::root(&loader);
        let mut layout = KvLayout::default();
        let rotary = (architecture.rotary)(checkpoint);
        let rope = rotary.build(config, backend).map_err(|cause| Error::at(&checkpoint.place, cause))?;
        let table = root.stored("model.embed_tokens", config.vocab_size, config.hidden_size)?;
        let head = if checkpoint.is_tied() { "model.embed_tokens" } else { "lm_head" };
        let block = |layer| (architecture.block)(&root.layer(layer), &mut layout);
        let model = Self {
            embed_tokens: Embedding::new(backend, table),
            rope,
            layers: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: root.norm("model.norm", config.hidden_size)?,
            lm_head: root.head(head)?,
            layout,
            backend: backend.clone(),
            vocab_size: config.vocab_size,
        };
        backend.synchronize()?;
        Ok(model)
    }

    /// The length of a row of logits, which may exceed the tokenizer's vocabulary.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn page_bytes(&self) -> usize {
        self.layout.page_bytes(&self.backend)
    }

    pub fn new_cache(&self, pages: usize) -> Result<KvCache> {
        self.layout.allocate(&self.backend, pages)
    }

    /// Writes the step's tokens into `cache`, and gives the logits of its outputs, row after row.
    pub fn forward(&self, step: &Step, cache: &mut KvCache) -> Result<Vec<f32>> {
        let prepared = PreparedStep::new(&self.backend, step)?;
        let mut pass = Pass { step: &prepared, angles: self.rope.angles(&prepared), cache, selection: None };
        let mut residual = Residual::new(self.embed_tokens.forward(step.tokens())?);
        for layer in &self.layers {
            layer.forward(&mut residual, &mut pass)?;
        }
        if step.outputs().is_empty() {
            // No read-back follows, and the engine must not queue work that it can no longer interrupt.
            self.backend.synchronize()?;
            return Ok(Vec::new());
        }
        let x = residual.select(step.outputs())?.normed(&self.norm)?;
        Ok(self.lm_head.forward(&x)?.to_vec()?)
    }
}
