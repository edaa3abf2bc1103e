//! Launches a product with one matrix, or with one for each head.

use candle_core::{Result, bail};

use super::matmul::Matmul;
use super::weights::WeightStack;
use crate::gpu::args;
use crate::gpu::queue::{DeviceBuffer, Gpu, address_of};
use crate::gpu::storage::DeviceTensor;
use crate::weights::Matrix;

pub struct DeviceLinear {
    weights: WeightStack,
    bias: Option<DeviceBuffer>,
    is_exact: bool,
}

impl DeviceLinear {
    /// `stack` has one matrix for each head.
    pub fn new(gpu: &Gpu, stack: &[Matrix], bias: Option<&[f32]>, is_exact: bool) -> Result<Self> {
        let weights = WeightStack::new(gpu, stack)?;
        let bias = bias.map(|bias| gpu.constant(&bias[..weights.rows])).transpose()?;
        Ok(Self { weights, bias, is_exact })
    }

    pub fn gpu(&self) -> &Gpu {
        self.weights.gpu()
    }

    pub(super) fn weights(&self) -> &WeightStack {
        &self.weights
    }

    pub(super) fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    /// Maps `[tokens, heads, cols]` to `[tokens, heads, rows]`.
    pub fn forward(&self, x: &DeviceTensor) -> Result<DeviceTensor> {
        let WeightStack { count, rows, cols, .. } = self.weights;
        let (tokens, ..) = x.by_head();
        if x.by_head() != (tokens, count, cols) {
            bail!("{count} matrices of {cols} columns were given {:?}", x.shape());
        }
        let out = DeviceTensor::empty(self.gpu(), (tokens, count, rows))?;
        let extras = args::Matmul { bias: address_of(self.bias.as_ref()), ..Default::default() };
        // SAFETY: `x` was checked, and `out` and the bias were made to fit.
        unsafe { Matmul { extras, ..Matmul::dense(&self.weights, x, &out, self.is_exact) }.launch()? };
        Ok(out)
    }
}
