//! Launches sparse attention's indexer (`source/indexer.h`).

use std::ops::Range;

use candle_core::{Result, bail};

use super::attention_tile::{AttentionTile, splits};
use super::select::DeviceSelection;
use crate::gpu::args;
use crate::gpu::driver::Kernel;
use crate::gpu::storage::{DeviceRows, DeviceStep, DeviceTensor};

/// The most scores that are held at once.
const MAX_SCORES: usize = 32 << 20;

pub struct DeviceIndexer<'a> {
    /// `[tokens, heads, width]`
    pub queries: DeviceTensor,
    /// `[tokens, heads]`
    pub weights: DeviceTensor,
    pub keys: &'a DeviceRows,
    pub step: &'a DeviceStep,
    /// Tokens are chosen in pools of this many, each scored by the key of its last.
    pub pool: usize,
}

impl DeviceIndexer<'_> {
    /// The best `budget` pools, and the tokens after the last complete one.
    pub fn select(&self, budget: usize) -> Result<DeviceSelection> {
        let tokens = self.step.tokens();
        let selection = DeviceSelection::empty(self.step.gpu(), tokens, (budget + 1) * self.pool - 1)?;
        let at_once = (MAX_SCORES / self.stride()).max(1);
        for first in (0..tokens).step_by(at_once) {
            selection.choose(
                &self.scores(first..tokens.min(first + at_once))?,
                first,
                self.pool,
                self.step,
            )?;
        }
        Ok(selection)
    }

    /// A row for each of these tokens, of which only the scores of its complete pools are defined.
    pub fn scores(&self, tokens: Range<usize>) -> Result<DeviceTensor> {
        let gpu = self.step.gpu();
        let keys = self.keys.args(self.step)?;
        let (count, heads, width) = self.queries.by_head();
        let kernel = if self.keys.is_exact() { Kernel::IndexScoresExact } else { Kernel::IndexScores };
        let shared_bytes = AttentionTile::of(kernel, gpu).shared_bytes(width, 0, 2);
        let fits = count == self.step.tokens()
            && tokens.end <= count
            && self.weights.by_head() == (count, 1, heads)
            && (keys.heads as usize, keys.width as usize) == (1, width);
        let Some(shared_bytes) = shared_bytes.filter(|_| fits) else {
            bail!(
                "an indexer's queries of {:?} do not fit the step, its cache or the card",
                self.queries.shape()
            );
        };
        let scores = DeviceTensor::empty(gpu, (tokens.len(), self.stride()))?;
        let splits = splits(gpu, tokens.len().div_ceil(4));
        let args = args::Index {
            queries: self.queries.rows(),
            weights: self.weights.rows(),
            keys,
            step: self.step.address(),
            scores: scores.buffer().address(),
            first_token: tokens.start as u32,
            heads: heads as u32,
            splits: splits as u32,
            stride: self.stride() as u32,
            pool: self.pool as u32,
            unused: 0,
        };
        // SAFETY: the shapes and the pages were checked, and a row of scores has room for the pools of any context.
        unsafe { gpu.launch(kernel, tokens.len() * splits, shared_bytes, args) };
        Ok(scores)
    }

    /// The length of a row of scores: a power of two, so that a growing context seldom needs a new graph.
    fn stride(&self) -> usize {
        let mut pools = 1;
        while !self.step.fits_context((pools + 1) * self.pool - 1) {
            pools *= 2;
        }
        pools
    }
}
