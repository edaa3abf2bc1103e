//! The sizes that the kernels of `source/scores.h` were compiled with, and the shared memory that follows from them.

use crate::gpu::driver::Kernel;
use crate::gpu::queue::Gpu;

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
        let scores = self.slices * self.rows * (self.keys + 8) * size_of::<f32>();
        let shares = self.rows * (self.keys * self.value_bytes + 16);
        let factors = self.rows * 8 * size_of::<f32>();
        let buffer = self.keys * (padded(keys) + if values == 0 { 0 } else { padded(values) });
        let last_buffer = buffer.max(self.rows * padded(keys));
        let bytes = scores + shares + factors + (buffers - 1) * buffer + last_buffer;
        (keys <= self.max_key_width && bytes <= self.max_shared_bytes).then_some(bytes)
    }
}

/// How many ways to split the keys of `blocks` blocks, so that they fill the GPU.
pub(super) fn splits(gpu: &Gpu, blocks: usize) -> usize {
    (gpu.capabilities().multiprocessors * gpu.tuning().attention_blocks / blocks).clamp(1, MAX_SPLITS)
}
