//! A runtime whose model computes nothing. All else is the product's own: the template, the ledger, the cache and the
//! pre-warms. So it counts the tokens that a real one would compute.

use anyhow::Result;
use ruminate_kernels::PAGE_TOKENS;
use ruminate_kernels::ops::Logits;
use ruminate_models::Checkpoint;
use ruminate_models::placement::CacheSize;

use crate::cache::{PageId, SlotId};
use crate::chat::Template;
use crate::engine::Engine;
use crate::engine::forward::{Chunk, DraftChunk, Forward};
use crate::runtime::drafts::DrafterFactory;
use crate::runtime::load::{Footprint, ModelFiles};
use crate::runtime::sizing;
use crate::{Draft, Options, Runtime};

/// Unless the options set limits, neither this machine's memory nor the model's context ends a count.
const ROOMY_TOKENS: usize = 1 << 22;
const ROOMY_SNAPSHOTS: usize = 256;

pub struct Counter {
    pub runtime: Runtime,
    /// The context that the real model would have, if memory were no limit.
    pub context_length: usize,
}

struct NoModel {
    vocabulary: usize,
}

/// Reads the model's headers and tokenizer, and none of its weights.
pub fn load(name: &str, options: &Options) -> Result<Counter> {
    let backend = options.backend()?;
    let checkpoint = Checkpoint::open(name)?;
    let positions = checkpoint.max_positions();
    sizing::check(options, positions)?;
    let template = Template::choose(&checkpoint, options.chat_template.as_deref())?;

    let sizes = options.for_loading().sizes(&checkpoint.summary(), &backend);
    let footprint = Footprint {
        device: backend.to_string(),
        token_bytes: sizes.token_bytes() as usize,
        snapshot_bytes: sizes.state_bytes() as usize,
    };
    let cache_tokens = options.cache_tokens.unwrap_or(usize::MAX).min(ROOMY_TOKENS);
    let is_hybrid = footprint.snapshot_bytes > 0;
    let size = CacheSize {
        context_length: options.context_length.unwrap_or(usize::MAX).min(cache_tokens),
        cache_pages: cache_tokens.div_ceil(PAGE_TOKENS),
        state_slots: if is_hybrid { options.cache_snapshots.unwrap_or(ROOMY_SNAPSHOTS) } else { 0 },
    };
    let context_length = size.context_length.min(positions);

    let model = NoModel { vocabulary: checkpoint.tokenizer.token_bytes().len() };
    // Pages that hold nothing must never reach a cache folder.
    let files = ModelFiles { backend, disk: None, checkpoint, copy: None, template, features: None };
    let (info, config) = files.describe(name, options, footprint, size);
    let start_engine = |disk| Engine::start_with(move || Ok(model), disk, config);
    let runtime = files.into_runtime(info, DrafterFactory::new(Draft::Off, false), options, start_engine)?;
    Ok(Counter { runtime, context_length })
}

impl Forward for NoModel {
    fn forward(&mut self, chunks: &[Chunk]) -> crate::Result<Vec<Logits>> {
        let outputs: usize = chunks.iter().map(|chunk| chunk.outputs).sum();
        Ok((0..outputs).map(|_| vec![0.0; self.vocabulary].into()).collect())
    }

    fn has_draft_layer(&self) -> bool {
        false
    }

    fn draft(&mut self, _: &[DraftChunk]) -> crate::Result<Vec<Vec<u32>>> {
        Ok(Vec::new())
    }

    fn copy_page(&mut self, _: PageId, _: PageId, _: usize) -> crate::Result<()> {
        Ok(())
    }

    fn export_page(&self, _: PageId, _: usize) -> crate::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn import_page(&mut self, _: PageId, _: usize, _: &[u8]) -> crate::Result<()> {
        Ok(())
    }

    fn export_state(&self, _: SlotId) -> crate::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn import_state(&mut self, _: SlotId, _: &[u8]) -> crate::Result<()> {
        Ok(())
    }
}
