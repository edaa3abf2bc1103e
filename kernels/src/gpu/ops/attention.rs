//! Launches attention over the pages (`source/attention.h`).
//!
//! A *row* is one query head of one token. A block takes some rows of one span that share a cached head, and
//! one *split* of their keys. If there are several splits, a second kernel merges them.

use candle_core::{Result, bail};

use super::select::DeviceSelection;
use crate::gpu::args;
use crate::gpu::driver::{Capabilities, DeviceAddress, Kernel, WARPS};
use crate::gpu::queue::{Gpu, address_of};
use crate::gpu::storage::{DeviceRows, DeviceStep, DeviceTensor};

const NARROW_VALUES: usize = 128;
const WIDE_VALUES: usize = 512;
/// The merge has a thread for each split.
const MAX_SPLITS: usize = 256;

/// The sizes that an attention or indexer kernel was compiled with.
#[derive(Clone, Copy)]
pub(super) struct AttentionTile {
    rows: usize,
    keys: usize,
    value_bytes: usize,
    /// The rows of one matrix instruction.
    matrix_rows: usize,
}

impl AttentionTile {
    pub fn of(kernel: Kernel, device: &Capabilities) -> Self {
        let tiles = &device.attention_tiles;
        let (shape, value_bytes) = match kernel {
            Kernel::AttendExact | Kernel::IndexScoresExact => (tiles.exact, 4),
            Kernel::AttendNarrow => (tiles.narrow, 2),
            _ => (tiles.wide, 2),
        };
        Self { rows: shape.rows, keys: shape.keys, value_bytes, matrix_rows: device.matrix_rows }
    }

    /// A block's shared memory, as `Workspace` in `source/scores.h` lays it out. `keys` and `values` are
    /// widths, and `values` is zero where the values are the front of the keys.
    pub fn shared_bytes(self, keys: usize, values: usize) -> usize {
        let padded = |width: usize| width.next_multiple_of(16) * self.value_bytes + 16;
        let slices = (WARPS / (self.rows / self.matrix_rows * (self.keys / 8))).max(1);
        let scores = slices * self.rows * (self.keys + 4) * size_of::<f32>();
        let shares = self.rows * (self.keys * self.value_bytes + 16);
        let factors = self.rows * 8 * size_of::<f32>();
        let own_values = if values == 0 { 0 } else { self.keys * padded(values) };
        scores + shares + factors + (self.rows + self.keys) * padded(keys) + own_values
    }
}

pub struct DeviceAttention<'a> {
    pub keys: &'a DeviceRows,
    pub values: &'a DeviceRows,
    pub value_width: usize,
    pub scale: f32,
    pub selection: Option<&'a DeviceSelection>,
}

impl DeviceAttention<'_> {
    /// A query is `front` and then `back`, each `[tokens, heads, _]`. Gives `[tokens, heads, value width]`.
    pub fn forward(
        &self,
        front: &DeviceTensor,
        back: Option<&DeviceTensor>,
        step: &DeviceStep,
    ) -> Result<DeviceTensor> {
        let (tokens, heads, front_width) = front.by_head();
        let back_width = back.map_or(0, |back| back.by_head().2);
        let keys = self.keys.args(step)?;
        let values = self.values.args(step)?;
        let fits = tokens == step.tokens()
            && back.is_none_or(|back| back.by_head() == (tokens, heads, back_width))
            && front_width + back_width == keys.width as usize
            && heads.is_multiple_of(keys.heads as usize)
            && (values.heads, values.format) == (keys.heads, keys.format)
            && self.value_width <= values.width as usize
            && self.selection.is_none_or(|selection| selection.tokens() == tokens);
        if !fits {
            bail!("queries of {:?} do not fit the step or its cache", front.shape());
        }
        let out = DeviceTensor::empty(step.gpu(), (tokens, heads, self.value_width))?;
        let args = args::Attend {
            front: front.rows(),
            back: back.map(DeviceTensor::rows).unwrap_or_default(),
            keys,
            values,
            step: step.address(),
            selection: address_of(self.selection.map(DeviceSelection::buffer)),
            selection_stride: self.selection.map_or(0, DeviceSelection::stride) as u32,
            out: out.buffer().address(),
            heads: heads as u32,
            front_width: front_width as u32,
            value_width: self.value_width as u32,
            scale: self.scale,
            ..Default::default()
        };
        if self.selection.is_some() {
            // Each token has keys of its own, so each is a span.
            self.launch(step.gpu(), args, 0, &vec![1; tokens])?;
        } else {
            for (spans, lengths) in step.span_groups() {
                self.launch(step.gpu(), args, spans, lengths)?;
            }
        }
        Ok(out)
    }

    fn launch(&self, gpu: &Gpu, args: args::Attend, spans: DeviceAddress, lengths: &[usize]) -> Result<()> {
        let (kernel, tile, shared_bytes) = self.kernel(gpu, &args)?;
        let kv_heads = args.keys.heads as usize;
        let group = args.heads as usize / kv_heads;
        let blocks =
            kv_heads * lengths.iter().map(|tokens| (tokens * group).div_ceil(tile.rows)).sum::<usize>();
        let splits = splits(gpu, blocks);
        // Each row of each split has its mixed values, its highest score and its total.
        let partial =
            (splits > 1).then(|| gpu.scratch::<f32>(blocks * tile.rows * splits * (self.value_width + 2)));
        let partial = partial.transpose()?;
        let args = args::Attend {
            spans,
            partial: address_of(partial.as_ref()),
            splits: splits as u32,
            block_rows: tile.rows as u32,
            ..args
        };
        // SAFETY: `forward` checked the shapes and the pages, and the blocks cover just these spans.
        unsafe { gpu.launch(kernel, blocks * splits, shared_bytes, args) };
        if splits > 1 {
            let shared_bytes = (MAX_SPLITS + 2 * WARPS) * size_of::<f32>();
            // SAFETY: as above, with a block for each of the rows that `partial` has room for.
            unsafe { gpu.launch(Kernel::MergeSplits, blocks * tile.rows, shared_bytes, args) };
        }
        Ok(())
    }

    fn kernel(&self, gpu: &Gpu, args: &args::Attend) -> Result<(Kernel, AttentionTile, usize)> {
        let own_values = if args.values.address == args.keys.address { 0 } else { self.value_width };
        let choices: &[_] = match self.keys.is_exact() {
            true => &[(Kernel::AttendExact, WIDE_VALUES)],
            false => &[(Kernel::AttendNarrow, NARROW_VALUES), (Kernel::AttendWide, WIDE_VALUES)],
        };
        for &(kernel, max_values) in choices {
            let tile = AttentionTile::of(kernel, gpu.capabilities());
            let shared_bytes = tile.shared_bytes(args.keys.width as usize, own_values);
            if self.value_width <= max_values && shared_bytes <= gpu.capabilities().max_shared_bytes {
                return Ok((kernel, tile, shared_bytes));
            }
        }
        let fix = if self.keys.is_exact() { "drop `--dtype f32` and `--kv-dtype f32`, or " } else { "" };
        bail!("heads of {} values are too wide for {}; {fix}use `--device cpu`", args.keys.width, gpu.id())
    }
}

/// How many ways to split the keys of `blocks` blocks, so that they fill the GPU.
pub(super) fn splits(gpu: &Gpu, blocks: usize) -> usize {
    (gpu.capabilities().multiprocessors * gpu.tuning().attention_blocks / blocks).clamp(1, MAX_SPLITS)
}
