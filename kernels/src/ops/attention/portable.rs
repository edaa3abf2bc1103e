//! Attention in stock candle ops, which the tuned implementations are tested against.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::spec::{HostSelection, Span};
use crate::storage::{KeyTile, KvRows, QueryTile, SpanContext, StepMetadata, mask};

pub struct PortableAttention<'a> {
    pub keys: &'a KvRows,
    pub values: &'a KvRows,
    pub value_width: usize,
    pub scale: f32,
    pub selection: Option<&'a HostSelection>,
}

/// The softmax over the keys so far.
struct OnlineSoftmax {
    max: Tensor,
    total: Tensor,
    mixed: Tensor,
}

impl PortableAttention<'_> {
    pub fn forward(&self, front: &Tensor, back: Option<&Tensor>, step: &StepMetadata) -> Result<Tensor> {
        let queries = match back {
            Some(back) => Tensor::cat(&[front, back], 2)?,
            None => front.clone(),
        };
        let queries = (queries * f64::from(self.scale))?;
        let mut mixed = Vec::new();
        for context in &step.contexts {
            for tile in &context.tiles {
                mixed.push(self.tile(&queries, context, tile)?);
            }
        }
        Tensor::cat(&mixed, 0)
    }

    /// Tiled matrix products joined by an online softmax.
    fn tile(&self, queries: &Tensor, context: &SpanContext, tile: &QueryTile) -> Result<Tensor> {
        let count = tile.rows.len();
        let kv_heads = self.keys.shape.heads;
        let group = queries.dim(1)? / kv_heads;
        let queries = queries.narrow(0, tile.rows.start, count)?.reshape((count, kv_heads, group, ()))?;
        let queries = queries.transpose(0, 1)?.reshape((kv_heads, count * group, ()))?;
        let mut softmax = None;
        for key_tile in &tile.keys {
            let slots = context.slots.narrow(0, key_tile.positions.start, key_tile.positions.len())?;
            let read = |rows: &KvRows| rows.read(&slots)?.transpose(0, 1)?.contiguous();
            let keys = read(self.keys)?;
            let values = if std::ptr::eq(self.keys, self.values) {
                keys.narrow(2, 0, self.value_width)?.contiguous()?
            } else {
                read(self.values)?
            };
            let mut scores = queries.matmul(&keys.t()?)?;
            if let Some(mask) = self.mask(context.span, &tile.rows, key_tile)? {
                let by_token = scores.reshape((kv_heads, count, group, ()))?;
                scores = by_token.broadcast_add(&mask.unsqueeze(1)?)?.reshape(scores.shape())?;
            }
            softmax = Some(OnlineSoftmax::advance(softmax, &scores, &values)?);
        }
        let OnlineSoftmax { total, mixed, .. } = softmax.expect("a token sees at least itself");
        let mixed = mixed.broadcast_div(&total)?.reshape((kv_heads, count, group, ()))?;
        mixed.transpose(0, 1)?.reshape((count, kv_heads * group, ()))
    }

    /// The step's causal mask, unless an indexer chose for some of these tokens.
    fn mask(&self, span: &Span, rows: &Range<usize>, keys: &KeyTile) -> Result<Option<Tensor>> {
        let chosen = |row: usize| self.selection.and_then(|selection| selection.of(row));
        if rows.clone().all(|row| chosen(row).is_none()) {
            return Ok(keys.causal_mask.clone());
        }
        let is_hidden = |row: usize, key: usize| match chosen(row) {
            Some(chosen) => chosen.binary_search(&(key as u32)).is_err(),
            None => key > span.last_visible(row),
        };
        mask(rows, &keys.positions, is_hidden).map(Some)
    }
}

impl OnlineSoftmax {
    fn advance(earlier: Option<Self>, scores: &Tensor, values: &Tensor) -> Result<Self> {
        let mut max = scores.max_keepdim(2)?;
        if let Some(earlier) = &earlier {
            max = max.maximum(&earlier.max)?;
        }
        let weights = scores.broadcast_sub(&max)?.exp()?;
        let mut total = weights.sum_keepdim(2)?;
        let mut mixed = weights.matmul(values)?;
        if let Some(earlier) = earlier {
            let keep = (earlier.max - &max)?.exp()?;
            total = (total + (earlier.total * &keep)?)?;
            mixed = (mixed + earlier.mixed.broadcast_mul(&keep)?)?;
        }
        Ok(Self { max, total, mixed })
    }
}
