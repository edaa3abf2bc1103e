//! What attention is asked for, and the pieces that it is cut into.
//!
//! A *block* is the queries of a few tokens that read the same cached rows. A *tile* is the keys that are
//! multiplied at a time. A *segment* is a run of tiles with a softmax of its own.

use std::ops::Range;

use crate::cpu::kv_rows::HostRows;
use crate::cpu::view::View;
use crate::spec::{PAGE_TOKENS, Span};

/// Keys in a tile.
pub const TILE: usize = PAGE_TOKENS;
/// Queries in the smallest register tile.
pub const QUERY_STEP: usize = 4;
/// Below the score of any key that a query sees, and above that of any that it does not.
pub const MASKED: f32 = -1e30;

pub struct AttentionProblem<'a> {
    /// The parts of each query, side by side; rows are tokens times heads.
    pub queries: &'a [View<'a>],
    pub heads: usize,
    pub keys: &'a HostRows,
    /// The first `value_width` values of these rows are mixed.
    pub values: &'a HostRows,
    pub value_width: usize,
    pub scale: f32,
}

impl AttentionProblem<'_> {
    /// Query heads for each cached head.
    pub fn group(&self) -> usize {
        self.heads / self.keys.shape.heads
    }

    pub fn query_count(&self, block: &QueryBlock) -> usize {
        block.tokens.len() * self.group()
    }

    /// The row, among tokens times heads, of one of a block's queries.
    pub fn row(&self, block: &QueryBlock, query: usize) -> usize {
        let group = self.group();
        (block.tokens.start + query / group) * self.heads + block.kv_head * group + query % group
    }
}

pub struct QueryBlock<'a> {
    pub span: &'a Span,
    pub tokens: Range<usize>,
    pub kv_head: usize,
    /// The positions to read, if not all.
    pub selected: Option<&'a [u32]>,
}

impl QueryBlock<'_> {
    pub fn key_count(&self) -> usize {
        self.selected.map_or(self.span.last_visible(self.tokens.end - 1) + 1, <[u32]>::len)
    }

    #[inline(always)]
    pub fn position(&self, key: usize) -> usize {
        self.selected.map_or(key, |selected| selected[key] as usize)
    }

    #[inline(always)]
    pub fn slot(&self, key: usize) -> usize {
        self.span.slot(self.position(key))
    }

    /// Whether the tile is full, and every query sees all of it.
    #[inline(always)]
    pub fn sees_all(&self, tile: &Range<usize>) -> bool {
        tile.len() == TILE && self.position(tile.end - 1) <= self.span.last_visible(self.tokens.start)
    }
}

/// Cuts `keys`, which must start where a segment does, at places that are the same for every sequence.
///
/// Early segments are short, so that threads can share the decode of a short context. Later ones are long,
/// as each costs a merge.
pub fn segments(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let mut start = keys.start;
    std::iter::from_fn(move || {
        let len = match start {
            ..512 => 128,
            512..1024 => 256,
            1024..32_768 => 512,
            32_768.. => 1024,
        };
        let segment = start..keys.end.min(start + len);
        start = segment.end;
        (!segment.is_empty()).then_some(segment)
    })
}
