//! The KV cache in a GPU's memory: for each slot, a row for each head.
//!
//! An f32 or f16 row is just its values. A q8 row is a signed byte for each value, padded to a multiple of 32,
//! and then an f32 scale for each 32, padded to a multiple of eight bytes.
//!
//! Invariant: no kernel reads a slot that was not written, so the memory is never cleared.

use std::ops::Range;

use candle_core::{Result, bail};

use super::gather::{StridedRows, gather};
use super::step::DeviceStep;
use crate::gpu::args::{Cache, RowFormat};
use crate::gpu::queue::{DeviceBuffer, Gpu};
use crate::options::KvDtype;
use crate::spec::{PAGE_TOKENS, RowShape};

const Q8_GROUP: usize = 32;

pub struct DeviceRows {
    buffer: DeviceBuffer,
    dtype: KvDtype,
    shape: RowShape,
    pages: usize,
}

impl DeviceRows {
    pub fn row_bytes(dtype: KvDtype, width: usize) -> usize {
        match dtype {
            KvDtype::F32 => 4 * width,
            KvDtype::Auto => 2 * width,
            KvDtype::Q8 => (width.div_ceil(Q8_GROUP) * (Q8_GROUP + 4)).next_multiple_of(8),
        }
    }

    pub fn new(gpu: &Gpu, dtype: KvDtype, shape: RowShape, pages: usize) -> Result<Self> {
        let buffer = gpu.allocate(pages * PAGE_TOKENS * shape.heads * Self::row_bytes(dtype, shape.width))?;
        Ok(Self { buffer, dtype, shape, pages })
    }

    pub fn gpu(&self) -> &Gpu {
        self.buffer.gpu()
    }

    pub fn slot_bytes(&self) -> usize {
        self.shape.heads * Self::row_bytes(self.dtype, self.shape.width)
    }

    /// Copies the rows of `slots` to the slots from `to` on. The two ranges do not overlap.
    pub fn copy(&self, slots: Range<usize>, to: usize) -> Result<()> {
        gather(self.at(slots.start), None, self.at(to), 1, slots.len() * self.slot_bytes())
    }

    /// The bytes of these slots in each of `all`, which are on one GPU, in one read-back.
    pub fn export(all: &[&Self], slots: Range<usize>) -> Result<Vec<u8>> {
        let (joined, len) = Self::transfer_buffer(all, &slots)?;
        for (rows, part, len) in Self::parts(all, &slots, &joined) {
            gather(rows, None, part, 1, len)?;
        }
        joined.read(0, len)
    }

    /// The reverse of [`Self::export`], in one upload.
    pub fn import(all: &[&Self], slots: Range<usize>, bytes: &[u8]) -> Result<()> {
        let (joined, len) = Self::transfer_buffer(all, &slots)?;
        joined.write(0, &bytes[..len])?;
        for (rows, part, len) in Self::parts(all, &slots, &joined) {
            gather(part, None, rows, 1, len)?;
        }
        Ok(())
    }

    fn transfer_buffer(all: &[&Self], slots: &Range<usize>) -> Result<(DeviceBuffer, usize)> {
        let len = slots.len() * all.iter().map(|rows| rows.slot_bytes()).sum::<usize>();
        Ok((all[0].gpu().scratch::<u8>(len)?, len))
    }

    /// For each of `all`: where its slots are, where they go in `joined`, and their length in bytes.
    fn parts<'a>(
        all: &'a [&Self],
        slots: &'a Range<usize>,
        joined: &'a DeviceBuffer,
    ) -> impl Iterator<Item = (StridedRows<'a>, StridedRows<'a>, usize)> {
        all.iter().scan(0, move |offset, rows| {
            let len = slots.len() * rows.slot_bytes();
            let part = StridedRows { buffer: joined, offset: *offset, stride: 0 };
            *offset += len;
            Some((rows.at(slots.start), part, len))
        })
    }

    fn at(&self, slot: usize) -> StridedRows<'_> {
        StridedRows { buffer: &self.buffer, offset: slot * self.slot_bytes(), stride: 0 }
    }

    pub(in crate::gpu) fn buffer(&self) -> &DeviceBuffer {
        &self.buffer
    }

    pub(in crate::gpu) fn is_exact(&self) -> bool {
        self.dtype == KvDtype::F32
    }

    /// The cache as a kernel's argument. Refuses a step that uses pages which the cache does not have.
    pub(in crate::gpu) fn args(&self, step: &DeviceStep) -> Result<Cache> {
        if !step.fits_pages(self.pages) || step.gpu() != self.gpu() {
            bail!("a step uses a page past a cache of {}, or another GPU's", self.pages);
        }
        let format = match self.dtype {
            KvDtype::F32 => RowFormat::F32,
            KvDtype::Auto => RowFormat::F16,
            KvDtype::Q8 => RowFormat::Q8,
        };
        Ok(Cache {
            address: self.buffer.address(),
            format: format as u32,
            row_bytes: Self::row_bytes(self.dtype, self.shape.width) as u32,
            heads: self.shape.heads as u32,
            width: self.shape.width as u32,
        })
    }
}
