//! Apple's GPUs: Metal itself, or for tests, Metal's kernels on CUDA's driver.

#[cfg(not(feature = "metal"))]
pub mod emulated;
#[cfg(feature = "metal")]
pub mod native;

use super::capabilities::{AttentionTiles, Capabilities, TileShape};
use super::tuning::Tuning;

/// The sizes are those of `source/metal.metal`.
fn capabilities(multiprocessors: usize, max_shared_bytes: usize) -> Capabilities {
    Capabilities {
        has_dedicated_memory: false,
        // Apple's GPUs have no integer dot product, so floats are faster there.
        has_integer_products: false,
        multiprocessors,
        max_shared_bytes,
        max_tile_tokens: 32,
        matrix_rows: 8,
        attention_tiles: AttentionTiles {
            narrow: TileShape { rows: 16, keys: 32 },
            wide: TileShape { rows: 8, keys: 16 },
            exact: TileShape { rows: 8, keys: 8 },
        },
        default_tuning: Tuning { matvec_blocks: 16, attention_blocks: 4, tile_tokens: 32 },
    }
}
