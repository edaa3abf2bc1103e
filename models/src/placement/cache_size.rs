//! Decides the context length, and the size of the cache: its KV pages and its slots for recurrent state.
//!
//! [`size_cache`] serves before loading, with the memory that a placement leaves, and after, with what is free.

use ruminate_kernels::PAGE_TOKENS;

use super::assignment::{LayerPlacement, Placement};
use super::machine::{MachineMemory, WORKING_BYTES, gigabytes};
use super::sizes::{MIN_STATE_SLOTS, ModelSizes};

/// A context long enough for a coding agent. Experts leave the GPU to make room for this many tokens.
pub const TARGET_CONTEXT_TOKENS: u64 = 32_768;
/// This many slots serve some fifty conversations.
const MAX_DEFAULT_SLOTS: usize = 256;
/// Without `--cache-tokens`, the cache is larger than this only for a longer context.
const MAX_DEFAULT_TOKENS: usize = 1 << 20;

/// The values of `--ctx`, `--cache-tokens` and `--cache-snapshots`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheOptions {
    pub context_length: Option<usize>,
    pub cache_tokens: Option<usize>,
    pub state_slots: Option<usize>,
}

pub struct CacheSize {
    pub context_length: usize,
    pub cache_pages: usize,
    pub state_slots: usize,
}

/// Whose memory the cache lies in.
#[derive(Clone, Copy)]
pub enum MemoryKind {
    Host,
    /// A GPU's, which is the host's too.
    Unified,
    Dedicated,
}

/// One device's memory for the cache, and its share of a page and of a slot.
#[derive(Clone)]
pub struct CacheBudget {
    available: usize,
    /// The part of `available` that the cache takes unless the options say otherwise.
    default_bytes: usize,
    page_bytes: usize,
    state_bytes: usize,
}

/// Sizes the cache for the devices that have layers. `positions` is the model's longest context.
///
/// Every device holds its share of every page and every slot, so the tightest one decides.
pub fn size_cache(
    options: CacheOptions,
    positions: usize,
    budgets: Vec<CacheBudget>,
) -> Result<CacheSize, String> {
    let default_slots = budgets.iter().filter_map(|budget| budget.default_slots(options)).min();
    let state_slots = default_slots.map_or(0, |slots| options.state_slots.unwrap_or(slots));
    let mut tokens = usize::MAX;
    for mut budget in budgets {
        budget.reserve_slots(state_slots)?;
        // A device may have recurrent layers only.
        if budget.page_bytes > 0 {
            tokens = tokens.min(budget.cache_tokens(options, positions)?);
        }
    }
    Ok(CacheSize {
        context_length: options.context_length.unwrap_or(positions.min(tokens)),
        cache_pages: tokens.div_ceil(PAGE_TOKENS),
        state_slots,
    })
}

impl Placement {
    /// What each device with layers will have for the cache once the weights are loaded.
    pub fn cache_budgets(&self, sizes: &ModelSizes, machine: &MachineMemory) -> Vec<CacheBudget> {
        let budget = |stage: &[LayerPlacement]| {
            let device = stage[0].attention;
            let card = device.map(|card| &machine.cards[card]);
            let free = card.map_or(machine.host, |card| card.free);
            let available = free.saturating_sub(self.resident(sizes, device)) as usize;
            let kind = match card {
                None => MemoryKind::Host,
                Some(card) if card.shares_host_memory => MemoryKind::Unified,
                Some(_) => MemoryKind::Dedicated,
            };
            let usage = self.usage(sizes, device);
            CacheBudget::new(
                available,
                kind,
                usage.token_bytes as usize * PAGE_TOKENS,
                usage.state_bytes as usize,
            )
        };
        self.layers.chunk_by(|one, next| one.attention == next.attention).map(budget).collect()
    }
}

impl CacheBudget {
    /// Sets memory aside for a vision tower, unless that would take over half of the cache.
    pub fn reserve_for_tower(&mut self, bytes: usize) -> bool {
        let has_room = bytes <= self.default_bytes / 2;
        if has_room {
            self.available -= bytes;
            self.default_bytes -= bytes;
        }
        has_room
    }

    /// `available` is what is free with the weights loaded.
    pub fn new(available: usize, kind: MemoryKind, page_bytes: usize, state_bytes: usize) -> Self {
        // The placement left the working memory free, but another program may have taken some since.
        let on_gpu = available.saturating_sub(WORKING_BYTES as usize).max(available / 8);
        // The host's other programs need this memory too.
        let on_host = available / 2;
        let target_pages = TARGET_CONTEXT_TOKENS as usize / PAGE_TOKENS;
        let target = target_pages * page_bytes + MIN_STATE_SLOTS as usize * state_bytes;
        let default_bytes = match kind {
            MemoryKind::Host => on_host,
            MemoryKind::Unified => on_host.max(target).min(on_gpu),
            MemoryKind::Dedicated => on_gpu,
        };
        Self { available, default_bytes, page_bytes, state_bytes }
    }

    fn tokens_in(&self, bytes: usize) -> usize {
        bytes / self.page_bytes * PAGE_TOKENS
    }

    /// Slots take half of the cache, unless the pages that the placement counted on leave less.
    /// `None` on a device without recurrent layers.
    fn default_slots(&self, options: CacheOptions) -> Option<usize> {
        let tokens =
            options.cache_tokens.or(options.context_length).unwrap_or(TARGET_CONTEXT_TOKENS as usize);
        let for_pages = tokens.div_ceil(PAGE_TOKENS).saturating_mul(self.page_bytes);
        let for_slots = (self.default_bytes / 2).min(self.default_bytes.saturating_sub(for_pages));
        let slots = for_slots.checked_div(self.state_bytes)?;
        Some(slots.clamp(MIN_STATE_SLOTS as usize, MAX_DEFAULT_SLOTS))
    }

    fn reserve_slots(&mut self, slots: usize) -> Result<(), String> {
        let bytes = slots * self.state_bytes;
        if bytes > self.available {
            return Err(format!(
                "{slots} snapshots of recurrent state need {}, but {} is free; keep `--cache-snapshots` under {}",
                gigabytes(bytes as u64),
                gigabytes(self.available as u64),
                self.available / self.state_bytes,
            ));
        }
        self.available -= bytes;
        self.default_bytes = self.default_bytes.saturating_sub(bytes).max(self.available / 8);
        Ok(())
    }

    fn cache_tokens(&self, options: CacheOptions, positions: usize) -> Result<usize, String> {
        let tokens = options.cache_tokens.unwrap_or_else(|| self.default_tokens(options, positions));
        let limit = self.tokens_in(self.available);
        if tokens > limit || tokens == 0 {
            let needed = tokens as f64 / PAGE_TOKENS as f64 * self.page_bytes as f64 / 1e9;
            return Err(format!(
                "a cache of {tokens} tokens needs {needed:.1} GB, but {} is free; \
                 keep `--ctx` and `--cache-tokens` under {limit}",
                gigabytes(self.available as u64),
            ));
        }
        Ok(tokens)
    }

    fn default_tokens(&self, options: CacheOptions, positions: usize) -> usize {
        let tokens = self.tokens_in(self.default_bytes).min(MAX_DEFAULT_TOKENS.max(positions));
        tokens.max(options.context_length.unwrap_or(0))
    }
}
