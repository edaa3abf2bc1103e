//! The sizes that the kernels of `source/scores.h` were compiled with, and the shared memory that follows from them.

use crate::gpu::driver::{Kernel, TileShape};
use crate::gpu::queue::Gpu;
use crate::spec::PAGE_TOKENS;

/// The merge has a thread for each split.
const MAX_SPLITS: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct AttentionTile {
    pub rows: usize,
    keys: usize,
    slices: usize,
    value_bytes: usize,
    max_key_width: usize,
    max_value_width: usize,
    max_shared_bytes: usize,
}

impl AttentionTile {
    pub fn of(kernel: Kernel, gpu: &Gpu) -> Self {
        let tiles = &gpu.capabilities().attention_tiles;
        let (shape, value_bytes, max_key_width, max_value_width) = match kernel {
            Kernel::AttendExact | Kernel::IndexScoresExact => (tiles.exact, 4, 640, 512),
            Kernel::AttendNarrow => (tiles.narrow, 2, 128, 128),
            Kernel::AttendMedium => (tiles.medium, 2, 256, 256),
            Kernel::AttendPages { key_width, .. } => (page_tile(key_width), 2, 640, 512),
            _ => (tiles.wide, 2, 640, 512),
        };
        Self {
            rows: shape.rows,
            keys: shape.keys,
            slices: shape.slices,
            value_bytes,
            max_key_width,
            max_value_width,
            max_shared_bytes: gpu.capabilities().max_shared_bytes,
        }
    }

    pub fn takes_values(self, width: usize) -> bool {
        width <= self.max_value_width
    }

    /// A block's shared memory, as `Workspace` lays it out, or `None` if the rows are too wide. `keys` and `values`
    /// are widths, and `values` is zero where the values are the front of the keys.
    pub fn shared_bytes(self, keys: usize, values: usize, buffers: usize) -> Option<usize> {
        let padded = |width: usize| width.next_multiple_of(16) * self.value_bytes + 16;
        let buffer = self.keys * (padded(keys) + if values == 0 { 0 } else { padded(values) });
        let last_buffer = buffer.max(self.rows * padded(keys));
        self.with_softmax(keys, (buffers - 1) * buffer + last_buffer)
    }

    /// As [`Self::shared_bytes`], for the kernel that leaves all but eight keys in their pages.
    pub fn shared_bytes_by_page(self, keys: usize, values: usize) -> Option<usize> {
        self.with_softmax(keys, 8 * (keys + values) * self.value_bytes)
    }

    fn with_softmax(self, keys: usize, buffer_bytes: usize) -> Option<usize> {
        let scores = self.slices * self.rows * (self.keys + 8) * size_of::<f32>();
        let shares = self.rows * (self.keys * self.value_bytes + 16);
        let factors = self.rows * 8 * size_of::<f32>();
        let bytes = scores + shares + factors + buffer_bytes;
        (keys <= self.max_key_width && bytes <= self.max_shared_bytes).then_some(bytes)
    }
}

/// `Page` in `source/metal/page_attention.metal`.
fn page_tile(key_width: u32) -> TileShape {
    let slices = match key_width {
        ..=128 => 1,
        129..=256 => 2,
        _ => 4,
    };
    TileShape { rows: 16, keys: PAGE_TOKENS, slices }
}

/// How many ways to split the keys of `blocks` blocks, so that they fill the GPU.
pub(super) fn splits(gpu: &Gpu, blocks: usize) -> usize {
    (gpu.capabilities().multiprocessors * gpu.tuning().attention_blocks / blocks).clamp(1, MAX_SPLITS)
}
