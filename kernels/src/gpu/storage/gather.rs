//! Launches copies of rows within a GPU.

use candle_core::Result;

use crate::gpu::args::{self, JobKind};
use crate::gpu::queue::{DeviceBuffer, KernelJob, address_of};

/// The bytes that a block copies.
const GATHER_BYTES: usize = 4096;

/// Evenly spaced rows of a buffer. Offsets and strides are in bytes, and even.
#[derive(Clone, Copy)]
pub struct StridedRows<'a> {
    pub buffer: &'a DeviceBuffer,
    pub offset: usize,
    pub stride: usize,
}

impl StridedRows<'_> {
    fn address(&self, rows: usize, row_bytes: usize) -> Result<u64> {
        self.buffer.range(self.offset, (rows - 1) * self.stride + row_bytes)
    }
}

/// Copies the first `rows` rows, or those that `indexes` names.
pub fn gather(
    from: StridedRows,
    indexes: Option<&[u32]>,
    to: StridedRows,
    rows: usize,
    row_bytes: usize,
) -> Result<()> {
    let gpu = to.buffer.gpu();
    let rows_read = indexes.and_then(|indexes| indexes.iter().max()).map_or(rows, |&last| last as usize + 1);
    let indexes = indexes.map(|indexes| gpu.upload(&indexes[..rows])).transpose()?;
    let args = args::Gather {
        from: from.address(rows_read, row_bytes)?,
        indexes: address_of(indexes.as_ref()),
        to: to.address(rows, row_bytes)?,
        from_stride: from.stride as u32,
        to_stride: to.stride as u32,
        rows: rows as u32,
        row_bytes: row_bytes as u32,
    };
    let job = KernelJob::small(JobKind::Gather, rows * row_bytes.div_ceil(GATHER_BYTES), args);
    // SAFETY: both ranges were checked against their buffers.
    unsafe { gpu.job(job, &[Some(from.buffer), indexes.as_ref()], &[Some(to.buffer)]) };
    Ok(())
}
