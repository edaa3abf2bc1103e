//! Launches latent attention for a step with a long chunk of prefill (`source/expansion.cuh`).
//!
//! A query's head takes 1,088 multiplications for each of GLM-4.7-Flash's latents, and 512 for an expanded key and
//! value. Expanding those costs as much as 400 tokens save. So a long span expands its whole context, a few heads at
//! a time, and the step's other spans attend to the latents as usual.

use std::ops::Range;

use candle_core::Result;

use super::attention::{AttentionLaunch, DeviceAttention};
use super::attention_tile::AttentionTile;
use super::linear::DeviceLinear;
use super::rounding::GROUP;
use crate::gpu::args::{self, Cache, RowFormat};
use crate::gpu::driver::Kernel;
use crate::gpu::queue::DeviceBuffer;
use crate::gpu::storage::{DeviceStep, DeviceTensor, LongSpan};

/// The expanded keys that are held at once, unless one head's take more. The values take about as much again.
const KEY_BYTES: usize = 64 << 20;
/// Heads are added to a launch until it has this many blocks for each multiprocessor, so that uneven ones even out.
const BLOCKS_IN_TURN: usize = 8;

pub struct DeviceExpansion<'a> {
    pub latents: DeviceAttention<'a>,
    /// For each head, `[rank, plain width]`.
    pub keys_up: &'a DeviceLinear,
    /// For each head, `[value width, rank]`.
    pub values_up: &'a DeviceLinear,
    /// `[tokens, heads, plain width]`
    pub plain: &'a DeviceTensor,
    pub rotated: Option<&'a DeviceTensor>,
    pub step: &'a DeviceStep,
}

impl DeviceExpansion<'_> {
    /// Gives `[tokens, heads, value width]`, or `None` if nothing is to be expanded.
    pub fn forward(&self) -> Result<Option<DeviceTensor>> {
        let long_spans = self.step.long_spans();
        if long_spans.is_empty() {
            return Ok(None);
        }
        let Some(shared_bytes) = self.shared_bytes()? else { return Ok(None) };
        let (tokens, heads, _) = self.plain.by_head();
        let out = DeviceTensor::empty(self.step.gpu(), (tokens, heads, self.values_up.weights().rows))?;
        let other_rows = rows_between(&long_spans, tokens);
        if !other_rows.is_empty() {
            let queries = self.keys_up.forward(self.plain)?;
            let mixed = self.latents.attend(&queries, self.rotated, self.step, long_spans.len())?;
            for rows in other_rows {
                let values = self.values_up.forward(&mixed.narrow(0, rows.start, rows.len())?)?;
                values.copy_to(&out.narrow(0, rows.start, rows.len())?)?;
            }
        }
        for span in &long_spans {
            let at_once = self.heads_at_once(span);
            for first in (0..heads).step_by(at_once) {
                self.attend(span, first..heads.min(first + at_once), shared_bytes, &out)?;
            }
        }
        Ok(Some(out))
    }

    /// The expansion's shared memory, or `None` if its kernel does not take these shapes.
    fn shared_bytes(&self) -> Result<Option<usize>> {
        let gpu = self.step.gpu();
        let (tokens, heads, plain_width) = self.plain.by_head();
        let latents = self.latents.keys.args(self.step)?;
        let rank = self.latents.value_width;
        let keys = self.keys_up.weights();
        let values = self.values_up.weights();
        let fits = self.latents.selection.is_none()
            && !self.latents.keys.is_exact()
            && [self.keys_up, self.values_up].iter().all(|up| up.gpu() == gpu && !up.has_bias())
            && tokens == self.step.tokens()
            && self.rotated.is_none_or(|rotated| rotated.by_head() == (tokens, heads, self.rotated_width()))
            && (latents.heads, latents.width as usize) == (1, rank + self.rotated_width())
            && (keys.count, keys.rows, keys.cols) == (heads, rank, plain_width)
            && (values.count, values.cols) == (heads, rank)
            && [rank, plain_width, values.rows].iter().all(|width| width.is_multiple_of(GROUP))
            && self.rotated_width().is_multiple_of(8)
            && self.key_width() + values.rows < latents.width as usize + rank;
        Ok(AttentionTile::of(Kernel::ExpandKeys, gpu)
            .shared_bytes(latents.width as usize, 0, 2)
            .filter(|_| fits))
    }

    fn rotated_width(&self) -> usize {
        self.rotated.map_or(0, |rotated| rotated.by_head().2)
    }

    fn key_width(&self) -> usize {
        self.plain.by_head().2 + self.rotated_width()
    }

    /// A power of two, as the splits of the keys then fill the multiprocessors that the heads leave.
    fn heads_at_once(&self, span: &LongSpan) -> usize {
        let gpu = self.step.gpu();
        let head_blocks = span.rows.len().div_ceil(AttentionTile::of(Kernel::AttendMedium, gpu).rows);
        let wanted = BLOCKS_IN_TURN * gpu.capabilities().multiprocessors / head_blocks;
        let room = KEY_BYTES / (span.context * self.key_width() * size_of::<half::f16>());
        1 << wanted.min(room).max(1).ilog2()
    }

    /// Room for a row of f16 for each of these heads, at each of the span's positions.
    fn expanded(&self, span: &LongSpan, heads: usize, width: usize) -> Result<(DeviceBuffer, Cache)> {
        let row_bytes = width * size_of::<half::f16>();
        // Few sizes, so that a growing context leaves few buffers in the pool.
        let buffer = self.step.gpu().scratch::<u8>((span.context * heads * row_bytes).next_power_of_two())?;
        let rows = Cache {
            address: buffer.address(),
            format: RowFormat::F16 as u32,
            row_bytes: row_bytes as u32,
            heads: heads as u32,
            width: width as u32,
        };
        Ok((buffer, rows))
    }

    fn attend(
        &self,
        span: &LongSpan,
        heads: Range<usize>,
        shared_bytes: usize,
        out: &DeviceTensor,
    ) -> Result<()> {
        let gpu = self.step.gpu();
        let plain_width = self.plain.by_head().2;
        let value_width = self.values_up.weights().rows;
        let (_key_buffer, keys) = self.expanded(span, heads.len(), self.key_width())?;
        let (_value_buffer, values) = self.expanded(span, heads.len(), value_width)?;
        let blocks = heads.len() * (plain_width + value_width) / GROUP;
        // A split of fewer positions would spend its time on its weights.
        let splits =
            (BLOCKS_IN_TURN * gpu.capabilities().multiprocessors / blocks).min(span.context / 512).max(1);
        let args = args::Expand {
            keys_up: self.keys_up.weights().args(),
            values_up: self.values_up.weights().args(),
            latents: self.latents.keys.args(self.step)?,
            keys,
            values,
            step: self.step.address(),
            codebooks: gpu.codebooks(),
            token: span.rows.end as u32 - 1,
            first_head: heads.start as u32,
            rank: self.latents.value_width as u32,
            plain_width: plain_width as u32,
            splits: splits as u32,
            unused: 0,
        };
        // SAFETY: `shared_bytes` checked the shapes and the pages, and both buffers hold the span's context.
        unsafe { gpu.launch(Kernel::ExpandKeys, blocks * splits, shared_bytes, args) };

        let of_heads = |tensor: &DeviceTensor| tensor.narrow(1, heads.start, heads.len());
        let attention = AttentionLaunch::new(
            &of_heads(self.plain)?,
            self.rotated.map(of_heads).transpose()?.as_ref(),
            [keys, values],
            &of_heads(out)?,
            self.latents.scale,
            self.step,
        )?;
        // SAFETY: the keys and the values have a row for each position that the span sees.
        unsafe { attention.unpaged().launch(span.address, &[span.rows.len()]) }
    }
}

/// The runs of a step's rows that are in none of these spans.
fn rows_between(spans: &[LongSpan], tokens: usize) -> Vec<Range<usize>> {
    let mut bounds: Vec<usize> = spans.iter().flat_map(|span| [span.rows.start, span.rows.end]).collect();
    bounds.extend([0, tokens]);
    bounds.sort_unstable();
    bounds.chunks(2).map(|pair| pair[0]..pair[1]).filter(|rows| !rows.is_empty()).collect()
}
