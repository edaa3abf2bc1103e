//! Apple's GPUs: Metal itself, or for tests, Metal's kernels on CUDA's driver.

#[cfg(not(feature = "metal"))]
pub mod emulated;
#[cfg(feature = "metal")]
pub mod native;

use super::capabilities::{AttentionTiles, Capabilities, TileShape};
use super::fast_path::FastPath;
use super::tuning::Tuning;

/// The sizes are those of `source/metal.metal`.
fn capabilities(multiprocessors: usize, max_shared_bytes: usize) -> Capabilities {
    Capabilities {
        has_dedicated_memory: false,
        // Apple's GPUs have no integer dot product, so floats are faster there.
        fast_paths: &[FastPath::Graphs, FastPath::FormatKernels, FastPath::Tiles],
        multiprocessors,
        page_bytes: 16 << 10,
        max_shared_bytes,
        max_tile_tokens: 32,
        attention_tiles: AttentionTiles {
            narrow: TileShape { rows: 16, keys: 32, slices: 1 },
            medium: TileShape { rows: 8, keys: 16, slices: 4 },
            wide: TileShape { rows: 8, keys: 16, slices: 4 },
            exact: TileShape { rows: 8, keys: 8, slices: 8 },
        },
        default_tuning: Tuning {
            matvec_blocks: 16,
            attention_blocks: 4,
            tile_tokens: 32,
            expansion_tokens: usize::MAX,
        },
    }
}
