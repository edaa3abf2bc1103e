//! What Apple's GPUs can do. The sizes are those of `source/metal/platform.h`.

use crate::gpu::driver::capabilities::{AttentionTiles, Capabilities, TileShape};
use crate::gpu::driver::{FastPath, Tuning};

pub fn capabilities(cores: usize) -> Capabilities {
    Capabilities {
        has_dedicated_memory: false,
        has_watchdog: true,
        // An M1 or M2 gives each thread of a kernel the registers of its hungriest branch.
        joins_jobs: false,
        // Apple's GPUs have no integer dot product, so floats are faster there.
        fast_paths: &[FastPath::Graphs, FastPath::FormatKernels, FastPath::PageAttention, FastPath::Tiles],
        multiprocessors: cores,
        page_bytes: 16 << 10,
        max_shared_bytes: 32 << 10,
        attention_tiles: AttentionTiles {
            narrow: TileShape { rows: 16, keys: 32, slices: 1 },
            medium: TileShape { rows: 8, keys: 16, slices: 4 },
            wide: TileShape { rows: 8, keys: 16, slices: 4 },
            exact: TileShape { rows: 8, keys: 8, slices: 8 },
        },
        default_tuning: Tuning {
            matvec_blocks: 16,
            attention_blocks: 4,
            tile_tokens: 64,
            expansion_tokens: usize::MAX,
        },
    }
}
