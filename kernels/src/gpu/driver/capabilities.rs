//! What a device can do, and the sizes that its kernels were compiled with.

use super::tuning::Tuning;

pub struct Capabilities {
    /// Whether the device's memory is its own, and not the host's too.
    pub has_dedicated_memory: bool,
    /// Whether the kernels can multiply 8-bit integers: `HAS_INTEGER_PRODUCTS` in the platform's source file.
    pub has_integer_products: bool,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub max_shared_bytes: usize,
    /// The most tokens in a matmul tile that fits in shared memory.
    pub max_tile_tokens: usize,
    /// The rows of one matrix instruction: `MATRIX_ROWS` in the source.
    pub matrix_rows: usize,
    pub attention_tiles: AttentionTiles,
    pub default_tuning: Tuning,
}

/// The tile of each attention kernel. The platform's file in `source/` has the same numbers.
pub struct AttentionTiles {
    pub narrow: TileShape,
    pub wide: TileShape,
    pub exact: TileShape,
}

/// The query rows and the keys that a block multiplies at once.
#[derive(Clone, Copy)]
pub struct TileShape {
    pub rows: usize,
    pub keys: usize,
}
