//! Decides the context length and the size of the KV cache.

use ruminate_kernels::PAGE_TOKENS;
use ruminate_models::plan::{WORKING_BYTES, default_cache_tokens};
use ruminate_models::{DeviceShare, Model};

use crate::{Error, Options, Result};

struct Memory {
    available: usize,
    page_bytes: usize,
    /// Whether it is a card's own, which nothing else needs.
    is_dedicated: bool,
}

impl Memory {
    fn tokens_in(&self, bytes: usize) -> usize {
        bytes / self.page_bytes * PAGE_TOKENS
    }
}

/// What can be refused before the weights are read.
pub fn check(options: &Options, positions: usize) -> Result<()> {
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

/// The context length, and the pages of the cache, from what is free now that the model is loaded.
pub fn choose(options: &Options, positions: usize, model: &Model) -> Result<(usize, usize)> {
    // Every device holds its share of every page, so the tightest decides.
    let mut choice = (usize::MAX, usize::MAX);
    for DeviceShare { backend: device, page_bytes, .. } in model.devices() {
        let available = device.available_memory().map_err(Error::load)?;
        let memory = Memory { available, page_bytes, is_dedicated: device.has_dedicated_memory() };
        choice = choice.min(choose_within(options, positions, &memory)?);
    }
    Ok(choice)
}

fn choose_within(options: &Options, positions: usize, memory: &Memory) -> Result<(usize, usize)> {
    let tokens = options.cache_tokens.unwrap_or_else(|| default_tokens(options, positions, memory));
    let most = memory.tokens_in(memory.available);
    if tokens > most || tokens == 0 {
        let needed = tokens as f64 / PAGE_TOKENS as f64 * memory.page_bytes as f64 / 1e9;
        let free = memory.available as f64 / 1e9;
        return Err(Error::load(format_args!(
            "a cache of {tokens} tokens needs {needed:.1} GB, but {free:.1} GB is free; \
             keep `--ctx` and `--cache-tokens` under {most}"
        )));
    }
    let context_length = options.context_length.unwrap_or(positions.min(tokens));
    Ok((context_length, tokens.div_ceil(PAGE_TOKENS)))
}

fn default_tokens(options: &Options, positions: usize, memory: &Memory) -> usize {
    let available = memory.available as u64;
    // The plan left the working memory free, but a driver rounds up what it is asked for.
    let spare = if memory.is_dedicated {
        available.saturating_sub(WORKING_BYTES).max(available / 8)
    } else {
        available / 2
    };
    let tokens =
        default_cache_tokens(spare, memory.page_bytes.div_ceil(PAGE_TOKENS) as u64, positions as u64);
    (tokens as usize).max(options.context_length.unwrap_or(0))
}
