//! The sizes of a recurrent layer, and the layout of its state.
//!
//! Invariant: a slot has one layout on every backend, which is also its exported form. It is f32:
//!
//! 1. For each value head, its matrix in *strips* of up to [`STRIP`] value columns, each strip `[key, column]`.
//!    Columns do not interact, so a strip is a task of its own, and lies in one piece.
//! 2. The last `taps - 1` inputs of the convolution, oldest first, each `[queries | keys | values]`.

use std::ops::Range;

use candle_core::{Result, bail};

/// Value columns in a strip.
pub(crate) const STRIP: usize = 32;
/// No size of a [`StateShape`] is above this, so no product of them overflows.
const MAX_SIZE: usize = 1024;

/// The sizes of a gated delta layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateShape {
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The convolution's kernel size.
    pub taps: usize,
}

impl StateShape {
    /// The size of a slot, which is the same on every backend, in memory and exported.
    pub fn slot_bytes(self) -> usize {
        self.slot_len() * size_of::<f32>()
    }

    /// The convolution's channels: the queries, the keys and the values.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }

    /// Refuses sizes that no layer can have.
    pub fn check(self) -> Result<()> {
        let sizes = [self.key_heads, self.value_heads, self.key_width, self.value_width, self.taps];
        if sizes.iter().any(|size| !(1..=MAX_SIZE).contains(size)) {
            bail!("a recurrent layer's sizes must be from 1 to {MAX_SIZE}, and this one has {self:?}");
        }
        if !self.value_heads.is_multiple_of(self.key_heads) {
            bail!("{} value heads cannot share {} key heads evenly", self.value_heads, self.key_heads);
        }
        Ok(())
    }

    pub(crate) fn matrices_len(self) -> usize {
        self.value_heads * self.key_width * self.value_width
    }

    pub(crate) fn slot_len(self) -> usize {
        self.matrices_len() + (self.taps - 1) * self.channels()
    }

    /// Strips in one head.
    pub(crate) fn strips(self) -> usize {
        self.value_width.div_ceil(STRIP)
    }

    pub(crate) fn strip_columns(self, strip: usize) -> Range<usize> {
        strip * STRIP..self.value_width.min((strip + 1) * STRIP)
    }
}
