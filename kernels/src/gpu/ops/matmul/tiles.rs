//! Sizes the launch of a product of many tokens (`source/tiles.h`).

use candle_core::Result;

use super::Matmul;
use crate::gpu::args::{self, JobKind, MAX_SPLIT_TILES, MatmulMode, Precision};
use crate::gpu::driver::{FastPath, Kernel, ProductKernel};
use crate::gpu::ops::rounding::{GROUP, with_rounded};
use crate::gpu::queue::{Gpu, KernelJob, address_of};

/// The size of `StagedRow` in `source/integer_tiles.cuh`, and the groups that it holds.
const INTEGER_TILE_ROW_BYTES: usize = 208;
const STAGE_GROUPS: usize = 4;
/// A group of f32, and padding.
const FLOAT_TILE_ROW_BYTES: usize = (GROUP + 4) * size_of::<f32>();
const TILE_ROWS: usize = 128;
const SMALL_TILE_TOKENS: usize = 32;
const LARGE_TILE_TOKENS: usize = 64;

impl Matmul<'_> {
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub(super) unsafe fn launch_tiles(&self) -> Result<()> {
        let gpu = self.gpu();
        let route = self.extras.route;
        let tile = tile_tokens(gpu, self.tokens);
        let token_tiles = match self.mode {
            MatmulMode::Dense => self.weights.count * self.tokens.div_ceil(tile),
            _ => max_tiles(self.tokens * route.top_k as usize, route.count as usize, tile),
        };
        let rows_in_tile = if self.gate.is_some() { TILE_ROWS / 2 } else { TILE_ROWS };
        let tiles = token_tiles * self.weights.rows.div_ceil(rows_in_tile);
        let window = self.split_groups(tiles);
        let splits = self.weights.cols.div_ceil(GROUP * window);

        let is_integer = self.precision() == Precision::Integer;
        let x = if is_integer { with_rounded(self.x)? } else { self.x.clone() };
        let partial =
            (splits > 1).then(|| gpu.scratch::<f32>(tiles * splits * tile * TILE_ROWS)).transpose()?;
        let (kernel, shared_bytes) = self.tile_kernel(tile);
        let job = KernelJob {
            kernel,
            kind: JobKind::Matmul,
            blocks: tiles * splits,
            shared_bytes,
            args: args::Matmul {
                rounded: address_of(x.rounded()),
                partial: address_of(partial.as_ref()),
                arrivals: gpu.arrivals(),
                window: window as u32,
                splits: splits as u32,
                ..self.args()
            },
        };
        // SAFETY: the caller vouches for `x`, and its rounded values and `partial` were made to fit.
        unsafe { self.queue(job, [Some(x.buffer()), x.rounded()], partial.as_ref()) };
        Ok(())
    }

    /// The kernel for tiles of this many tokens, and its shared memory.
    fn tile_kernel(&self, tile: usize) -> (Kernel, usize) {
        let rows = TILE_ROWS + tile;
        if !self.gpu().capabilities().joins_jobs {
            // The size of `Operands` in `source/metal/tiles.h`.
            return match self.precision() {
                Precision::Exact => {
                    (self.own_kernel(ProductKernel::FloatTiles), rows * GROUP * size_of::<f32>())
                }
                _ => (self.own_kernel(ProductKernel::HalfTiles), rows * GROUP * size_of::<half::f16>()),
            };
        }
        let kernel = if tile == LARGE_TILE_TOKENS { Kernel::LargeTiles } else { Kernel::SmallTiles };
        let row_bytes = if self.precision() == Precision::Integer {
            INTEGER_TILE_ROW_BYTES
        } else {
            FLOAT_TILE_ROW_BYTES
        };
        let results_bytes = tile * (TILE_ROWS + 8) * size_of::<f32>();
        (kernel, (rows * row_bytes).max(results_bytes))
    }

    /// The groups of columns that one block takes: all, unless that leaves multiprocessors without a block.
    fn split_groups(&self, tiles: usize) -> usize {
        let gpu = self.gpu();
        let can_split =
            self.mode == MatmulMode::Dense && tiles <= MAX_SPLIT_TILES && gpu.uses(FastPath::ColumnSplits);
        let wanted_splits = if can_split { gpu.capabilities().multiprocessors.div_ceil(tiles) } else { 1 };
        let stages = self.weights.cols.div_ceil(GROUP * STAGE_GROUPS);
        (stages / wanted_splits).max(1) * STAGE_GROUPS
    }
}

/// The tokens in a tile, in a step of `tokens`.
pub fn tile_tokens(gpu: &Gpu, tokens: usize) -> usize {
    if !gpu.capabilities().joins_jobs {
        LARGE_TILE_TOKENS
    } else if tokens <= SMALL_TILE_TOKENS {
        SMALL_TILE_TOKENS
    } else {
        gpu.tuning().tile_tokens
    }
}

/// The tiles that `pairs` of a token and an expert can need, however they are spread over the experts.
pub fn max_tiles(pairs: usize, experts: usize, tile: usize) -> usize {
    pairs / tile + experts.min(pairs)
}
