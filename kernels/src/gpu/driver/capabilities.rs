//! What a device can do, and the sizes that its kernels were compiled with.

use super::fast_path::FastPath;
use super::tuning::Tuning;

pub struct Capabilities {
    /// Whether the device's memory is its own, and not the host's too.
    pub has_dedicated_memory: bool,
    /// Whether the system ends work that keeps the device busy for long.
    pub has_watchdog: bool,
    /// Whether independent jobs share one launch of a kernel that can do them all. Otherwise each job has a kernel of
    /// its own, and each product one for its formats. The device then runs their launches at the same time.
    pub joins_jobs: bool,
    /// The fast paths that the platform's file in `source/` has kernels for.
    pub fast_paths: &'static [FastPath],
    pub multiprocessors: usize,
    /// The driver rounds a large allocation up to a multiple of this.
    pub page_bytes: usize,
    /// The most shared memory that a block may have.
    pub max_shared_bytes: usize,
    pub attention_tiles: AttentionTiles,
    pub default_tuning: Tuning,
}

/// The tile of each attention kernel. The platform's file in `source/` has the same numbers.
pub struct AttentionTiles {
    pub narrow: TileShape,
    pub medium: TileShape,
    pub wide: TileShape,
    pub exact: TileShape,
}

/// The query rows and the keys that a block multiplies at once, and the slices into which its warps cut their width.
#[derive(Clone, Copy)]
pub struct TileShape {
    pub rows: usize,
    pub keys: usize,
    pub slices: usize,
}
