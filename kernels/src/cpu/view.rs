//! Reads a CPU tensor's rows where they lie, and wraps a kernel's result as a tensor.

use candle_core::{Device, Result, Shape, Storage, Tensor, bail};

/// The rows along a tensor's last dimension, evenly spaced.
#[derive(Clone, Copy)]
pub struct View<'a> {
    data: &'a [f32],
    pub rows: usize,
    pub cols: usize,
    stride: usize,
}

impl<'a> View<'a> {
    pub fn new(data: &'a [f32], cols: usize) -> Self {
        Self { data, rows: data.len() / cols, cols, stride: cols }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.stride..][..self.cols]
    }
}

/// Copies only if the rows are not evenly spaced; a slice of the last dimension is.
pub fn with_view<R>(tensor: &Tensor, read: impl FnOnce(View) -> R) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { bail!("a CPU kernel was given a device tensor") };
    let dims = layout.dims();
    let strides = layout.stride();
    let Some((&cols, leading)) = dims.split_last() else { bail!("a CPU kernel was given a scalar") };
    let mut axes = leading.iter().zip(strides).rev().filter(|(len, _)| **len > 1).peekable();
    let stride = axes.peek().map_or(cols, |(_, stride)| **stride);
    let even = axes.try_fold(stride, |expected, (len, &stride)| (stride == expected).then_some(stride * len));
    if even.is_none() || (cols > 1 && strides[leading.len()] != 1) {
        return with_view(&tensor.force_contiguous()?, read);
    }
    let data = &storage.as_slice::<f32>()?[layout.start_offset()..];
    Ok(read(View { data, rows: leading.iter().product(), cols, stride }))
}

pub fn with_views<R>(first: &Tensor, second: &Tensor, read: impl FnOnce(View, View) -> R) -> Result<R> {
    with_view(first, |first| with_view(second, |second| read(first, second)))?
}

pub fn on_host(values: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(values, shape.into(), &Device::Cpu)
}
