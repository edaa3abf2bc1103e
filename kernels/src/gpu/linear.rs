//! Matrix products on a device.

use candle_core::quantized::QMatMul;
use candle_core::{DType, Module, Result, Tensor};

use super::weights::{device_bytes, upload};
use crate::backend::Backend;
use crate::format::Format;
use crate::matrix::Matrix;

pub enum DeviceLinear {
    Quantized(QMatMul),
    /// `[heads, rows, cols]`
    Dense(Tensor),
}

impl DeviceLinear {
    pub fn new(backend: &Backend, stack: &[Matrix]) -> Result<Self> {
        let heads = stack.len();
        let rows = stack[0].rows();
        let cols = stack[0].cols();
        let mut format = backend.loaded_format(stack[0].format(), cols, false);
        // Quantised products have no batched form, and Metal's mat-vec writes rows in eights, unchecked.
        let no_kernel = format.is_quantized() && (heads > 1 || !rows.is_multiple_of(8));
        // candle has no bf16 product on the CPU, where the tests run this.
        if no_kernel || (format == Format::BF16 && backend.device.is_cpu()) {
            format = Format::F16;
        }
        let bytes = device_bytes(backend, stack, format)?;
        let dense = |dtype| {
            Tensor::from_raw_buffer(&bytes, dtype, &[heads, rows, cols], &backend.device).map(Self::Dense)
        };
        match format {
            Format::F32 => dense(DType::F32),
            Format::F16 => dense(DType::F16),
            Format::BF16 => dense(DType::BF16),
            _ => QMatMul::from_qtensor(upload(&backend.device, format, &bytes, &[rows, cols])?)
                .map(Self::Quantized),
        }
    }

    /// Maps `[tokens, heads, cols]` to the values of `[tokens, heads, rows]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Quantized(weight) => weight.forward(&x.squeeze(1)?.contiguous()?),
            Self::Dense(weight) => {
                let x = x.to_dtype(weight.dtype())?.transpose(0, 1)?.contiguous()?;
                x.matmul(&weight.t()?)?.transpose(0, 1)?.to_dtype(DType::F32)
            }
        }
    }
}
