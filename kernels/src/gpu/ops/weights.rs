//! Weights on a GPU, in their files' own formats.

use candle_core::{Result, bail};

use crate::format::Format;
use crate::gpu::args;
use crate::gpu::queue::{DeviceBuffer, Gpu};
use crate::weights::{Blob, Matrix};

/// The kernels load whole vectors from a matrix's start.
const ALIGNMENT: usize = 16;

/// Matrices of one shape and format, one after another.
pub(super) struct WeightStack {
    pub buffer: DeviceBuffer,
    pub format: Format,
    pub count: usize,
    pub rows: usize,
    pub cols: usize,
}

impl WeightStack {
    pub fn new(gpu: &Gpu, stack: &[Matrix]) -> Result<Self> {
        let Some(first) = stack.first().filter(|first| stack.iter().all(|matrix| matrix.is_like(first)))
        else {
            bail!("the matrices of one stack differ in shape or format");
        };
        let whole = Blob::joined(stack.iter().map(Matrix::bytes));
        let aligned = whole.filter(|whole| whole.as_ptr().addr().is_multiple_of(ALIGNMENT));
        let buffer = match aligned.and_then(|whole| gpu.map(&whole)) {
            Some(mapped) => mapped,
            None => {
                let buffer = gpu.allocate_weights(stack.len() * first.bytes().len())?;
                buffer.write_parts(stack.iter().map(|matrix| &matrix.bytes()[..]))?;
                for matrix in stack {
                    matrix.bytes().release();
                }
                buffer
            }
        };
        Ok(Self {
            buffer,
            format: first.format(),
            count: stack.len(),
            rows: first.rows(),
            cols: first.cols(),
        })
    }

    /// Uploads weights to scratch memory, for one step.
    pub fn in_scratch(gpu: &Gpu, format: Format, rows: usize, cols: usize, bytes: &[u8]) -> Result<Self> {
        let buffer = gpu.scratch::<u8>(bytes.len())?;
        buffer.write_parts([bytes])?;
        Ok(Self { buffer, format, count: bytes.len() / (rows * format.row_bytes(cols)), rows, cols })
    }

    pub fn gpu(&self) -> &Gpu {
        self.buffer.gpu()
    }

    pub fn args(&self) -> args::Weights {
        let row_bytes = self.format.row_bytes(self.cols) as u32;
        args::Weights { address: self.buffer.address(), format: self.format as u32, row_bytes }
    }
}
