//! Decides where a model's vision tower runs, and how many tokens an image may take there.

use ruminate_kernels::Backend;
use ruminate_models::placement::{CacheBudget, CacheSize};

use super::sizing;
use crate::api::Options;
use crate::error::Result;

/// The tower's time grows with the square of these. Each holds a screenshot: 1280 x 1024, full HD, and 2560 x 1600.
const CPU_IMAGE_TOKENS: usize = 1280;
const METAL_IMAGE_TOKENS: usize = 2048;
const CUDA_IMAGE_TOKENS: usize = 4096;
/// What the widest tower holds for each token of the image that it is working on.
const RUN_BYTES_PER_TOKEN: usize = 128 << 10;

pub struct TowerPlacement {
    pub backend: Backend,
    pub image_tokens: usize,
}

/// Sizes the cache, and places a tower of `weight_bytes` on the first of the model's devices, or else on the CPU.
///
/// On a GPU its memory is set aside now, as the cache would leave none for the first image.
pub fn size_cache_beside_tower(
    options: &Options,
    positions: usize,
    budgets: Vec<CacheBudget>,
    first_device: &Backend,
    weight_bytes: u64,
) -> Result<(CacheSize, TowerPlacement)> {
    if first_device.is_gpu() && weight_bytes > 0 {
        let default =
            if first_device.has_dedicated_memory() { CUDA_IMAGE_TOKENS } else { METAL_IMAGE_TOKENS };
        let image_tokens = options.image_tokens.unwrap_or(default);
        let bytes = image_tokens.min(positions).saturating_mul(RUN_BYTES_PER_TOKEN) + weight_bytes as usize;
        let mut budgets = budgets.clone();
        if budgets[0].reserve_for_tower(bytes)
            && let Ok(size) = sizing::choose_among(options, positions, budgets)
        {
            return Ok((size, TowerPlacement { backend: first_device.clone(), image_tokens }));
        }
    }
    let image_tokens = options.image_tokens.unwrap_or(CPU_IMAGE_TOKENS);
    let size = sizing::choose_among(options, positions, budgets)?;
    Ok((size, TowerPlacement { backend: first_device.host(), image_tokens }))
}
