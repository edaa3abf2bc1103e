//! Times the model's steps at any depth, without prefilling up to it.
//!
//! One step's KV is computed, and copied into every page of the history. A step then reads as much memory, and does as
//! much arithmetic, as after a real history.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use ruminate_kernels::{FileWatcher, PAGE_TOKENS, StateSave, StateSlots};

use crate::cache::{PageId, SlotId};
use crate::engine::SLOTS_TO_RUN;
use crate::engine::forward::{Chunk, Forward, LoadedModel};
use crate::runtime::load::{Footprint, ModelFiles};
use crate::runtime::sizing;
use crate::{Info, Options};

/// A hybrid model's state after the first step, which every later one starts from.
const HISTORY_SLOT: SlotId = 0;
const SCRATCH_SLOT: SlotId = 1;

pub struct DepthProbe {
    model: LoadedModel,
    pub info: Info,
    /// The tokens of a whole step of prefill.
    pub chunk: usize,
    pages: Vec<PageId>,
    /// The steps take their tokens from here, in a circle.
    text: Vec<u32>,
    next_token: usize,
}

impl DepthProbe {
    /// The model gets a context of `context_length`, all of which is filled.
    pub fn load(name: &str, options: &Options, context_length: usize, text: &str) -> Result<Self> {
        ensure!(
            context_length >= 2 * PAGE_TOKENS,
            "the context is too short; set `--ctx {}` or more",
            2 * PAGE_TOKENS
        );
        let options = Options {
            context_length: Some(context_length),
            cache_tokens: Some(context_length),
            cache_snapshots: Some(SLOTS_TO_RUN),
            cache_dir: None,
            ..options.clone()
        };
        let (files, weights, _) = ModelFiles::load(name, &options)?;
        let size =
            sizing::choose_among(&options, files.checkpoint.max_positions(), sizing::budgets(&weights)?)?;
        let (info, config) = files.describe(name, &options, Footprint::of(&weights), size);
        let watcher = Arc::new(FileWatcher::start(files.checkpoint.files())?);
        let mut probe = Self {
            model: LoadedModel::new(weights, None, watcher, config)?,
            info,
            chunk: config.prefill_chunk.min(context_length / 2),
            pages: (0..config.pages as PageId).collect(),
            text: files.checkpoint.tokenizer.encode_plain(text)?,
            next_token: 0,
        };
        probe.fill()?;
        Ok(probe)
    }

    /// The seconds of one step that computes `tokens` after `start` others, and gives the last one's logits.
    pub fn time(&mut self, start: usize, tokens: usize) -> Result<f64> {
        let started = Instant::now();
        self.step(start, tokens, SCRATCH_SLOT)?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn fill(&mut self) -> Result<()> {
        let computed_pages = self.chunk.div_ceil(PAGE_TOKENS);
        self.step(0, computed_pages * PAGE_TOKENS, HISTORY_SLOT)?;
        for page in computed_pages..self.pages.len() {
            self.model.copy_page(self.pages[page % computed_pages], self.pages[page], PAGE_TOKENS)?;
        }
        Ok(())
    }

    fn step(&mut self, start: usize, count: usize, slot: SlotId) -> Result<()> {
        let tokens = self.text.iter().copied().cycle().skip(self.next_token).take(count).collect();
        self.next_token = (self.next_token + count) % self.text.len();
        let mut state = StateSlots::default();
        if self.info.cache_snapshots > 0 {
            state.from = (start > 0).then_some(HISTORY_SLOT);
            state.saves.push(StateSave { tokens: count, slot });
        }
        let pages = &self.pages[..(start + count).div_ceil(PAGE_TOKENS)];
        let coordinates = (start..start + count).map(|position| [position as u32; 3]).collect();
        let features = Vec::new();
        self.model.forward(&[Chunk {
            tokens,
            coordinates,
            features,
            start,
            pages,
            state,
            outputs: 1,
            temperature: 1.0,
        }])?;
        Ok(())
    }
}
