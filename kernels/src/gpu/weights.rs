//! Brings weights into a format that the device has a kernel for.

use candle_core::quantized::{QStorage, QTensor};
use candle_core::{Device, Result, bail};

use crate::backend::Backend;
use crate::format::Format;
use crate::matrix::Matrix;

impl Backend {
    /// The format that a weight of this row length takes once loaded.
    pub fn loaded_format(&self, stored: Format, cols: usize, is_routed_expert: bool) -> Format {
        if !self.gpu_ops {
            stored
        } else if self.exact {
            Format::F32
        } else if is_routed_expert {
            expert_format(&self.device, stored)
        } else {
            linear_format(stored, cols)
        }
    }
}

fn linear_format(stored: Format, cols: usize) -> Format {
    match stored.candle() {
        Some(_) => stored,
        None if Format::Q8_0.fits(cols) => Format::Q8_0,
        None => Format::F16,
    }
}

pub fn expert_format(device: &Device, stored: Format) -> Format {
    use Format::*;
    match stored {
        Q2_K | Q3_K | Q4_K | Q5_K | Q6_K => stored,
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL | IQ4_XS if device.is_metal() => stored,
        _ => Q8_0,
    }
}

/// The matrices one after another, in `format`.
pub fn device_bytes(backend: &Backend, stack: &[Matrix], format: Format) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(stack.len() * stack[0].rows() * format.row_bytes(stack[0].cols()));
    for matrix in stack {
        if matrix.format() == format {
            bytes.extend_from_slice(matrix.bytes());
            matrix.bytes().release();
        } else {
            backend.log_conversion(matrix.format(), format);
            bytes.extend_from_slice(backend.convert(matrix, format)?.bytes());
        }
    }
    Ok(bytes)
}

pub fn upload(device: &Device, format: Format, bytes: &[u8], dims: &[usize]) -> Result<QTensor> {
    let Some(dtype) = format.candle() else { bail!("candle cannot hold {format} weights") };
    QTensor::new(QStorage::from_data(bytes.into(), device, dtype)?, dims)
}
