//! Launches attention over the pages (`source/attention.h`, and `source/metal/page_attention.metal`).
//!
//! A *row* is one query head of one token. A block takes some rows of one span that share a cached head, and
//! one *split* of their keys. If there are several splits, a second kernel merges them.

use candle_core::{Result, bail};

use super::attention_tile::{AttentionTile, splits};
use super::select::DeviceSelection;
use crate::gpu::args::{self, Cache, RowFormat};
use crate::gpu::driver::{DeviceAddress, FastPath, Kernel, LANES, THREADS, WARPS};
use crate::gpu::queue::{Gpu, address_of};
use crate::gpu::storage::{DeviceRows, DeviceStep, DeviceTensor};

/// The size of `MergeSpace` in `source/merge.h`.
const MERGE_BYTES: usize = (5 * THREADS + 2 * WARPS) * size_of::<f32>();
/// The second part of a query is one quad for each lane.
const MAX_BACK_WIDTH: usize = 4 * LANES;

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
        self.attend(front, back, step, 0)
    }

    /// As [`Self::forward`], but the rows of the step's `skipped` longest spans stay undefined.
    pub(super) fn attend(
        &self,
        front: &DeviceTensor,
        back: Option<&DeviceTensor>,
        step: &DeviceStep,
        skipped: usize,
    ) -> Result<DeviceTensor> {
        let (tokens, heads, _) = front.by_head();
        if self.selection.is_some_and(|selection| selection.tokens() != tokens) {
            bail!("a selection is not for these {tokens} tokens");
        }
        let out = DeviceTensor::empty(step.gpu(), (tokens, heads, self.value_width))?;
        let rows = [self.keys.args(step)?, self.values.args(step)?];
        let mut attention = AttentionLaunch::new(front, back, rows, &out, self.scale, step)?;
        if let Some(selection) = self.selection {
            attention.args.selection = selection.buffer().address();
            attention.args.selection_stride = selection.stride() as u32;
            // SAFETY: the pages were checked. Each token has keys of its own, so each is a span.
            unsafe { attention.launch(0, &vec![1; tokens])? };
        } else {
            let attention = attention.by_page();
            for (spans, lengths) in step.span_groups(skipped) {
                // SAFETY: the pages were checked, and these are the step's own spans.
                unsafe { attention.launch(spans, &lengths)? };
            }
        }
        Ok(out)
    }
}

/// Attention whose shapes have been checked.
pub(super) struct AttentionLaunch<'a> {
    gpu: &'a Gpu,
    kernel: Kernel,
    shared_bytes: usize,
    args: args::Attend,
}

impl<'a> AttentionLaunch<'a> {
    pub fn new(
        front: &DeviceTensor,
        back: Option<&DeviceTensor>,
        [keys, values]: [Cache; 2],
        out: &DeviceTensor,
        scale: f32,
        step: &'a DeviceStep,
    ) -> Result<Self> {
        let (tokens, heads, front_width) = front.by_head();
        let back_width = back.map_or(0, |back| back.by_head().2);
        let value_width = out.by_head().2;
        let fits = tokens == step.tokens()
            && out.by_head() == (tokens, heads, value_width)
            && back.is_none_or(|back| back.by_head() == (tokens, heads, back_width))
            && front_width + back_width == keys.width as usize
            && heads.is_multiple_of(keys.heads as usize)
            && (values.heads, values.format) == (keys.heads, keys.format)
            && value_width <= values.width as usize;
        if !fits {
            bail!("queries of {:?} do not fit the step or its cache", front.shape());
        }
        let gpu = step.gpu();
        let choice = choose_kernel(gpu, keys, values, value_width).filter(|_| back_width <= MAX_BACK_WIDTH);
        let Some((kernel, buffers, shared_bytes)) = choice else {
            let is_exact = keys.format == RowFormat::F32 as u32;
            let fix = if is_exact { "drop `--dtype f32` and `--kv-dtype f32`, or " } else { "" };
            bail!("heads of {} values are too wide for {}; {fix}use `--device cpu`", keys.width, gpu.id())
        };
        let args = args::Attend {
            front: front.rows(),
            back: back.map(DeviceTensor::rows).unwrap_or_default(),
            out: out.rows(),
            keys,
            values,
            step: step.address(),
            heads: heads as u32,
            front_width: front_width as u32,
            value_width: value_width as u32,
            block_rows: AttentionTile::of(kernel, gpu).rows as u32,
            is_paged: 1,
            buffers: buffers as u32,
            scale,
            ..Default::default()
        };
        Ok(Self { gpu, kernel, shared_bytes, args })
    }

    /// Takes the kernel that multiplies whole pages where they lie, if there is one for this cache. Each row must see
    /// every earlier key.
    fn by_page(self) -> Self {
        let args::Attend { keys, values, value_width, .. } = self.args;
        let kernel = Kernel::AttendPages { key_width: keys.width, value_width };
        let tile = AttentionTile::of(kernel, self.gpu);
        let own_values = own_value_width(keys, values, value_width as usize);
        let has_matrices = keys.format == RowFormat::F16 as u32
            && [keys.width, values.width, value_width].iter().all(|width| width.is_multiple_of(8));
        match tile.shared_bytes_by_page(keys.width as usize, own_values) {
            Some(shared_bytes) if has_matrices && self.gpu.uses(FastPath::PageAttention) => {
                let args = args::Attend { block_rows: tile.rows as u32, ..self.args };
                Self { kernel, shared_bytes, args, ..self }
            }
            _ => self,
        }
    }

    /// For keys and values that lie in the order of their positions.
    pub fn unpaged(self) -> Self {
        Self { args: args::Attend { is_paged: 0, ..self.args }, ..self }
    }

    /// # Safety
    ///
    /// The step must have spans of these lengths at this address, and the cache a row for each key that they see.
    pub unsafe fn launch(&self, spans: DeviceAddress, lengths: &[usize]) -> Result<()> {
        let block_rows = self.args.block_rows as usize;
        let value_width = self.args.value_width as usize;
        let kv_heads = self.args.keys.heads as usize;
        let group = self.args.heads as usize / kv_heads;
        let blocks =
            kv_heads * lengths.iter().map(|tokens| (tokens * group).div_ceil(block_rows)).sum::<usize>();
        let splits = splits(self.gpu, blocks);
        // As `partial_row` in `source/attention_rows.h` has it.
        let row_floats = (2 * splits).next_multiple_of(4) + splits * value_width.next_multiple_of(4);
        let partial =
            (splits > 1).then(|| self.gpu.scratch::<f32>(blocks * block_rows * row_floats)).transpose()?;
        // A thread of the merge has about four splits, and at most sixteen.
        let merge_teams = splits.div_ceil(4).next_power_of_two().clamp(2, 16);
        let args = args::Attend {
            spans,
            span_count: lengths.len() as u32,
            partial: address_of(partial.as_ref()),
            splits: splits as u32,
            merge_teams: merge_teams as u32,
            row_blocks: blocks as u32,
            ..self.args
        };
        // SAFETY: `new` checked the shapes, the caller vouches for the rest, and the blocks cover just these spans.
        unsafe { self.gpu.launch(self.kernel, blocks * splits, self.shared_bytes, args) };
        if splits > 1 {
            let blocks_in_row = value_width.div_ceil(4 * THREADS / merge_teams);
            // SAFETY: as above, with blocks for each of the rows that `partial` has room for.
            unsafe {
                self.gpu.launch(Kernel::MergeSplits, blocks * block_rows * blocks_in_row, MERGE_BYTES, args)
            };
        }
        Ok(())
    }
}

/// The values that need room beside the keys: none, where they are the front of the keys.
fn own_value_width(keys: Cache, values: Cache, value_width: usize) -> usize {
    if values.address == keys.address { 0 } else { value_width }
}

/// The narrowest kernel for these rows, its buffers, and its shared memory.
fn choose_kernel(
    gpu: &Gpu,
    keys: Cache,
    values: Cache,
    value_width: usize,
) -> Option<(Kernel, usize, usize)> {
    let own_values = own_value_width(keys, values, value_width);
    let kernels: &[_] = match keys.format == RowFormat::F32 as u32 {
        true => &[Kernel::AttendExact],
        false => &[Kernel::AttendNarrow, Kernel::AttendMedium, Kernel::AttendWide],
    };
    let choices = kernels.iter().flat_map(|&kernel| [(kernel, 2), (kernel, 1)]);
    choices.into_iter().find_map(|(kernel, buffers)| {
        let tile = AttentionTile::of(kernel, gpu);
        let shared_bytes = tile.shared_bytes(keys.width as usize, own_values, buffers)?;
        tile.takes_values(value_width).then_some((kernel, buffers, shared_bytes))
    })
}
