//! All that the engine asks of a model.

use ruminate_kernels::Step;
use ruminate_models::{KvCache, Model};

use crate::cache::PageId;
use crate::{Error, Result};

/// One sequence's part of a forward pass.
pub struct Chunk<'a> {
    pub tokens: &'a [u32],
    /// The position of the first token. The pages hold the KV of all earlier ones.
    pub start: usize,
    pub pages: &'a [PageId],
    /// How many of the last tokens want logits.
    pub outputs: usize,
}

/// A model with its KV cache. The engine decides what each page holds.
pub trait Forward {
    /// The length of a row of logits.
    fn vocab_size(&self) -> usize;

    /// Writes each chunk's KV into its pages, and gives the logits of the outputs, row after row.
    ///
    /// It writes nothing before a chunk's start, so a pass that fails can be run again.
    fn forward(&mut self, chunks: &[Chunk]) -> Result<Vec<f32>>;

    /// Copies a page's first `tokens` tokens to another page.
    fn copy_page(&mut self, from: PageId, to: PageId, tokens: usize) -> Result<()>;

    /// The stored form of a page's first `tokens` tokens.
    fn export_page(&self, page: PageId, tokens: usize) -> Result<Vec<u8>>;

    fn import_page(&mut self, page: PageId, tokens: usize, bytes: &[u8]) -> Result<()>;
}

pub struct LoadedModel {
    model: Model,
    cache: KvCache,
}

impl LoadedModel {
    pub fn new(model: Model, pages: usize) -> Result<Self> {
        let cache = model.new_cache(pages).map_err(Error::load)?;
        Ok(Self { model, cache })
    }
}

impl Forward for LoadedModel {
    fn vocab_size(&self) -> usize {
        self.model.vocab_size()
    }

    fn forward(&mut self, chunks: &[Chunk]) -> Result<Vec<f32>> {
        let mut step = Step::default();
        for chunk in chunks {
            step.push(chunk.tokens, chunk.start, chunk.pages, chunk.outputs);
        }
        self.model.forward(&step, &mut self.cache).map_err(Error::compute)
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
}
