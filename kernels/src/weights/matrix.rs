//! A weight matrix as a checkpoint stores it: row-major bytes in some [`Format`].

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use super::blob::Blob;
use crate::format::Format;

#[derive(Clone)]
pub struct Matrix {
    format: Format,
    rows: usize,
    cols: usize,
    bytes: Blob,
}

impl Matrix {
    pub fn new(format: Format, rows: usize, cols: usize, bytes: Blob) -> Result<Self> {
        if rows == 0 || cols == 0 || !format.fits(cols) {
            bail!("{format} cannot hold a matrix of {rows} x {cols}");
        }
        if rows.checked_mul(format.row_bytes(cols)) != Some(bytes.len()) {
            bail!("{} bytes are not a {format} matrix of {rows} x {cols}", bytes.len());
        }
        Ok(Self { format, rows, cols, bytes })
    }

    pub fn from_values(format: Format, cols: usize, values: &[f32]) -> Result<Self> {
        Self::new(format, values.len() / cols, cols, format.encode(values)?.into())
    }

    /// Builds a matrix from E4M3 codes and the scale of each (row, column), which must not change within 128
    /// columns.
    pub fn from_fp8(cols: usize, codes: &Blob, scale: impl Fn(usize, usize) -> f32) -> Result<Self> {
        let rows = codes.len() / cols;
        let block_len = Format::Fp8.block_len();
        let mut bytes = Vec::with_capacity(rows * Format::Fp8.row_bytes(cols));
        for (row, codes) in codes.chunks_exact(cols).enumerate() {
            for (block, codes) in codes.chunks(block_len).enumerate() {
                bytes.extend(scale(row, block * block_len).to_le_bytes());
                bytes.extend_from_slice(codes);
                bytes.resize(bytes.len() + block_len - codes.len(), 0);
            }
        }
        codes.release();
        Self::new(Format::Fp8, rows, cols, bytes.into())
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn bytes(&self) -> &Blob {
        &self.bytes
    }

    /// Whether both have the same format and shape.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.format == other.format && self.rows == other.rows && self.cols == other.cols
    }

    /// A view of some rows. Panics if they are out of range.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let stride = self.format.row_bytes(self.cols);
        let bytes = self.bytes.slice(rows.start * stride, rows.len() * stride).expect("rows in range");
        Self { rows: rows.len(), bytes, ..*self }
    }

    /// Views of `rows` rows each, the last perhaps shorter.
    pub fn chunks(&self, rows: usize) -> impl Iterator<Item = Self> + '_ {
        (0..self.rows).step_by(rows).map(move |start| self.slice(start..self.rows.min(start + rows)))
    }

    pub fn values(&self) -> Result<Vec<f32>> {
        let values = self.format.decode(&self.bytes)?;
        let padded = values.len() / self.rows;
        if padded == self.cols {
            return Ok(values);
        }
        Ok(values.chunks(padded).flat_map(|row| &row[..self.cols]).copied().collect())
    }

    pub fn tensor(&self, device: &Device) -> Result<Tensor> {
        Tensor::from_vec(self.values()?, (self.rows, self.cols), device)
    }

    /// The transpose. Float formats are kept; others become `fallback`, as their blocks run along the rows.
    pub fn transposed(&self, fallback: Format) -> Result<Self> {
        let format = if self.format.block_len() == 1 { self.format } else { fallback };
        Self::from_values(format, self.rows, &self.tensor(&Device::Cpu)?.t()?.flatten_all()?.to_vec1()?)
    }
}
