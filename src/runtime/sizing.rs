//! Checks the options that size the cache, and applies them to a model's devices.

use ruminate_models::Model;
use ruminate_models::placement::{CacheBudget, CacheOptions, CacheSize, MemoryKind, size_cache};

use crate::engine::SLOTS_TO_RUN;
use crate::{Error, Options, Result};

/// The limit is low because each step scans all slots.
const MAX_STATE_SLOTS: usize = 4096;

/// Refuses the options that are wrong whatever the memory, before the weights are read.
pub fn check(options: &Options, positions: usize) -> Result<()> {
    if let Some(slots) = options.cache_snapshots
        && !(SLOTS_TO_RUN..=MAX_STATE_SLOTS).contains(&slots)
    {
        return Err(Error::load(format_args!(
            "`--cache-snapshots {slots}` is out of range; give {SLOTS_TO_RUN} to {MAX_STATE_SLOTS}"
        )));
    }
    let problem = match (options.context_length, options.cache_tokens) {
        (Some(..2), _) | (_, Some(..2)) => "`--ctx` and `--cache-tokens` must be at least 2".to_owned(),
        (Some(wanted), _) if wanted > positions => {
            format!("`--ctx {wanted}` is more than the model's {positions} positions; lower it")
        }
        (Some(wanted), Some(tokens)) if wanted > tokens => format!(
            "`--ctx {wanted}` does not fit in `--cache-tokens {tokens}`; lower the one or raise the other"
        ),
        _ => return Ok(()),
    };
    Err(Error::Load(problem))
}

/// What each of a model's devices has for the cache, now that the model is loaded.
pub fn budgets(model: &Model) -> Result<Vec<CacheBudget>> {
    let mut budgets = Vec::new();
    for device in model.devices() {
        let available = device.backend.available_memory().map_err(Error::load)?;
        let kind = match &device.backend {
            backend if backend.has_dedicated_memory() => MemoryKind::Dedicated,
            backend if backend.is_gpu() => MemoryKind::Unified,
            _ => MemoryKind::Host,
        };
        budgets.push(CacheBudget::new(available, kind, device.page_bytes, device.state_bytes));
    }
    Ok(budgets)
}

/// Sizes the cache from the budget of each device that has layers.
pub fn choose_among(options: &Options, positions: usize, budgets: Vec<CacheBudget>) -> Result<CacheSize> {
    let cache_options = CacheOptions {
        context_length: options.context_length,
        cache_tokens: options.cache_tokens,
        state_slots: options.cache_snapshots,
    };
    size_cache(cache_options, positions, budgets).map_err(Error::Load)
}
