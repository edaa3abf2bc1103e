//! Seeded inputs for the checks.

use candle_core::Result;
use fastrand::Rng;

use crate::backend::Backend;
use crate::format::Format;
use crate::spec::{Axis, RotaryPair};
use crate::storage::Tensor;
use crate::weights::Matrix;

pub fn noise(len: usize, rng: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

/// Values that are uniform between -1 and 1.
pub fn random_tensor(backend: &Backend, dims: &[usize], rng: &mut Rng) -> Result<Tensor> {
    Tensor::new(backend, noise(dims.iter().product(), rng), dims)
}

/// Weights of about the size that keeps a product as large as its input.
pub fn random_matrix(format: Format, rows: usize, cols: usize, rng: &mut Rng) -> Result<Matrix> {
    let size = (cols as f32).sqrt().recip() * 2.0;
    if format.candle().is_some() {
        let values: Vec<f32> = noise(rows * cols, rng).iter().map(|x| x * size).collect();
        return Matrix::from_values(format, cols, &values);
    }
    // Any bits are valid codes, so only the scale of each block needs care.
    let mut bytes = vec![0; rows * format.row_bytes(cols)];
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(format.block_bytes()) {
        let size = size * (0.5 + rng.f32());
        let scale = |typical_code: f32| half::f16::from_f32(size / typical_code).to_le_bytes();
        match format {
            Format::Fp8 => block[..4].copy_from_slice(&(size / 200.0).to_le_bytes()),
            Format::MXFP4 => block[0] = (128.0 + (size / 8.0).log2()) as u8,
            Format::IQ4_XS => block[..2].copy_from_slice(&scale(2000.0)),
            Format::IQ1_S => block[..2].copy_from_slice(&scale(10.0)),
            Format::IQ1_M => {
                let bits = u16::from_le_bytes(scale(10.0));
                for (nibble, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                    *byte = *byte & 15 | ((bits >> (4 * nibble)) as u8) << 4;
                }
            }
            Format::TQ1_0 | Format::TQ2_0 => block[format.block_bytes() - 2..].copy_from_slice(&scale(1.5)),
            _ => block[..2].copy_from_slice(&scale(100.0)),
        }
    }
    Matrix::new(format, rows, cols, bytes.into())
}

pub fn random_stack(
    format: Format,
    count: usize,
    rows: usize,
    cols: usize,
    rng: &mut Rng,
) -> Result<Vec<Matrix>> {
    (0..count).map(|_| random_matrix(format, rows, cols, rng)).collect()
}

pub fn random_pairs(count: usize, rng: &mut Rng) -> Vec<RotaryPair> {
    let axes = [Axis::Time, Axis::Row, Axis::Column].into_iter().cycle();
    noise(count, rng).into_iter().zip(axes).map(|(frequency, axis)| RotaryPair { frequency, axis }).collect()
}
