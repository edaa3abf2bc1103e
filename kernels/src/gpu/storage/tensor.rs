//! f32 values in a GPU's scratch memory.
//!
//! Invariant: a tensor's layout lies within its buffer, and its last dimension is contiguous.

use std::sync::Arc;

use candle_core::{Layout, Result, Shape, bail};

use super::gather::{StridedRows, gather};
use crate::gpu::args::Rows;
use crate::gpu::driver::DeviceAddress;
use crate::gpu::queue::{DeviceBuffer, Gpu};

const VALUE_BYTES: usize = size_of::<f32>();

#[derive(Clone)]
pub struct DeviceTensor {
    buffer: Arc<DeviceBuffer>,
    layout: Layout,
    product_input: Option<Arc<ProductInput>>,
}

/// Another form of a tensor's values, which saves a product with them a launch.
pub enum ProductInput {
    /// The values are the RMS norm of `x + update`, which a mat-vec can take itself. The weight is alive for as long
    /// as the norm's launch has not been submitted.
    BeforeNorm { x: DeviceTensor, update: Option<DeviceTensor>, weight: DeviceAddress, eps: f32 },
    /// The values rounded to eight bits, for integer tiles.
    Rounded(DeviceBuffer),
}

impl DeviceTensor {
    /// A tensor of undefined values, for a kernel to fill.
    pub(in crate::gpu) fn empty(gpu: &Gpu, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        if !(1..=3).contains(&shape.rank())
            || !(1..=u32::MAX as usize / VALUE_BYTES).contains(&shape.elem_count())
        {
            bail!("a GPU cannot hold a tensor of {shape:?}; lower `--prefill-chunk`");
        }
        Ok(Self::in_buffer(gpu.scratch::<f32>(shape.elem_count())?, Layout::contiguous(shape)))
    }

    /// The layout must lie within the buffer.
    pub(super) fn in_buffer(buffer: DeviceBuffer, layout: Layout) -> Self {
        Self { buffer: Arc::new(buffer), layout, product_input: None }
    }

    pub fn upload(gpu: &Gpu, values: &[f32], shape: &Shape) -> Result<Self> {
        let tensor = Self::empty(gpu, shape)?;
        tensor.buffer.write(0, values)?;
        Ok(tensor)
    }

    pub fn download(&self) -> Result<Vec<f32>> {
        let whole = self.contiguous()?;
        whole.buffer.read(whole.offset(), self.shape().elem_count())
    }

    pub fn gpu(&self) -> &Gpu {
        self.buffer.gpu()
    }

    pub fn shape(&self) -> &Shape {
        self.layout.shape()
    }

    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<Self> {
        Ok(Self {
            buffer: self.buffer.clone(),
            layout: self.layout.narrow(dim, start, len)?,
            product_input: None,
        })
    }

    /// `shape` has as many values.
    pub fn reshape(&self, shape: Shape) -> Result<Self> {
        if shape.rank() > 3 {
            bail!("a GPU cannot hold a tensor of {shape:?}");
        }
        let whole = self.contiguous()?;
        let layout = Layout::contiguous_with_offset(shape, whole.layout.start_offset());
        let mut reshaped = Self { layout, ..whole };
        if reshaped.by_head() != self.by_head() {
            reshaped.product_input = None;
        }
        Ok(reshaped)
    }

    /// Gathers these rows, each of which must be a row of this matrix.
    pub fn select_rows(&self, rows: &[u32]) -> Result<Self> {
        let (_, width) = self.shape().dims2()?;
        let out = Self::empty(self.gpu(), (rows.len(), width))?;
        gather(self.by_token(), Some(rows), out.by_token(), rows.len(), width * VALUE_BYTES)?;
        Ok(out)
    }

    /// Puts two matrices with as many rows side by side.
    pub fn join_columns(&self, right: &Self) -> Result<Self> {
        let (rows, left_width) = self.shape().dims2()?;
        let right_width = right.shape().dim(1)?;
        let out = Self::empty(self.gpu(), (rows, left_width + right_width))?;
        for (part, start, width) in [(self, 0, left_width), (right, left_width, right_width)] {
            gather(
                part.by_token(),
                None,
                out.narrow(1, start, width)?.by_token(),
                rows,
                width * VALUE_BYTES,
            )?;
        }
        Ok(out)
    }

    /// Fills `target`, a part of a tensor that is still being made. Both are contiguous, and of one shape.
    pub(in crate::gpu) fn copy_to(&self, target: &Self) -> Result<()> {
        gather(self.by_token(), None, target.by_token(), 1, self.shape().elem_count() * VALUE_BYTES)
    }

    pub(in crate::gpu) fn with_product_input(&self, input: Option<ProductInput>) -> Self {
        Self { product_input: input.map(Arc::new), ..self.clone() }
    }

    pub(in crate::gpu) fn product_input(&self) -> Option<&ProductInput> {
        self.product_input.as_deref()
    }

    pub(in crate::gpu) fn rounded(&self) -> Option<&DeviceBuffer> {
        match self.product_input()? {
            ProductInput::Rounded(buffer) => Some(buffer),
            ProductInput::BeforeNorm { .. } => None,
        }
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(in crate::gpu) fn contiguous(&self) -> Result<Self> {
        if self.layout.is_contiguous() {
            return Ok(self.clone());
        }
        let out = Self::empty(self.gpu(), self.shape())?;
        let (tokens, heads, width) = self.by_head();
        for head in 0..heads {
            let [from, to] = [self, &out].map(|tensor| StridedRows {
                offset: tensor.offset() + head * tensor.rows().head_stride as usize * VALUE_BYTES,
                ..tensor.by_token()
            });
            gather(from, None, to, tokens, width * VALUE_BYTES)?;
        }
        Ok(out)
    }

    pub(in crate::gpu) fn buffer(&self) -> &DeviceBuffer {
        &self.buffer
    }

    /// The tensor's tokens, heads and width. A dimension that it lacks counts as one.
    pub(in crate::gpu) fn by_head(&self) -> (usize, usize, usize) {
        match *self.shape().dims() {
            [tokens, heads, width] => (tokens, heads, width),
            [tokens, width] => (tokens, 1, width),
            _ => (1, 1, self.shape().elem_count()),
        }
    }

    pub(in crate::gpu) fn rows(&self) -> Rows {
        let (token_stride, head_stride) = match *self.layout.stride() {
            [token, head, _] => (token as u32, head as u32),
            [token, _] => (token as u32, 0),
            _ => (0, 0),
        };
        Rows { address: self.buffer.address() + self.offset() as u64, token_stride, head_stride }
    }

    fn by_token(&self) -> StridedRows<'_> {
        StridedRows {
            buffer: &self.buffer,
            offset: self.offset(),
            stride: self.rows().token_stride as usize * VALUE_BYTES,
        }
    }

    fn offset(&self) -> usize {
        self.layout.start_offset() * VALUE_BYTES
    }
}
