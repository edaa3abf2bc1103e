//! Launches RMS and layer norms (`source/norm.h`).

use candle_core::{Result, bail};

use super::matmul::takes_tiles;
use super::rounding::{GROUP, rounded_buffer};
use crate::gpu::args::{self, JobKind};
use crate::gpu::driver::{FastPath, LANES, THREADS};
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob, address_of};
use crate::gpu::storage::{DeviceTensor, ProductInput};

/// A longer row is normalised by a whole block, and not by a warp.
const SHORT_ROW: usize = 256;

pub struct DeviceNorm {
    weight: DeviceBuffer,
    /// A bias makes this a layer norm, which centres the values first.
    bias: Option<DeviceBuffer>,
    width: usize,
    eps: f32,
}

impl DeviceNorm {
    pub fn new(gpu: &Gpu, weight: &[f32], bias: Option<&[f32]>, eps: f32) -> Result<Self> {
        let bias = bias.map(|bias| gpu.constant(&bias[..weight.len()])).transpose()?;
        Ok(Self { weight: gpu.constant(weight)?, bias, width: weight.len(), eps })
    }

    pub fn gpu(&self) -> &Gpu {
        self.weight.gpu()
    }

    pub fn forward(&self, x: &DeviceTensor) -> Result<DeviceTensor> {
        self.launch(x, None, None)
    }

    /// Gives `x + update`, and the norm of that sum.
    pub fn add_norm(&self, x: &DeviceTensor, update: &DeviceTensor) -> Result<(DeviceTensor, DeviceTensor)> {
        let sum = DeviceTensor::empty(self.gpu(), x.shape())?;
        let normed = self.launch(x, Some(update), Some(&sum))?;
        Ok((sum, normed))
    }

    fn launch(
        &self,
        x: &DeviceTensor,
        update: Option<&DeviceTensor>,
        sum: Option<&DeviceTensor>,
    ) -> Result<DeviceTensor> {
        let (tokens, heads, width) = x.by_head();
        if width != self.width || update.is_some_and(|update| update.shape() != x.shape()) {
            bail!("a norm of {} values was given {:?}", self.width, x.shape());
        }
        let threads_per_row = if width <= SHORT_ROW || self.bias.is_some() { LANES } else { THREADS };
        let out = DeviceTensor::empty(self.gpu(), x.shape())?;
        // Products are what follows the norm of a whole token.
        let feeds_products = heads == 1 && self.bias.is_none();
        let has_tiles = takes_tiles(self.gpu(), tokens);
        let is_rounded =
            feeds_products && has_tiles && width.is_multiple_of(GROUP) && self.gpu().uses(FastPath::Integers);
        let rounded = is_rounded.then(|| rounded_buffer(x)).transpose()?;
        let sum = sum.map(DeviceTensor::buffer);
        let args = args::Norm {
            x: x.rows(),
            update: update.map(DeviceTensor::rows).unwrap_or_default(),
            weight: self.weight.address(),
            bias: address_of(self.bias.as_ref()),
            sum: address_of(sum),
            out: out.buffer().address(),
            rounded: address_of(rounded.as_ref()),
            rows: (tokens * heads) as u32,
            heads: heads as u32,
            width: width as u32,
            threads_per_row: threads_per_row as u32,
            is_centred: self.bias.is_some().into(),
            eps: self.eps,
        };
        let job = KernelJob::small(JobKind::Norm, (tokens * heads).div_ceil(THREADS / threads_per_row), args);
        let reads = [Some(x.buffer()), update.map(DeviceTensor::buffer)];
        // SAFETY: all the tensors have one shape, whose width is that of the weight and the bias.
        unsafe { self.gpu().job(job, &reads, &[Some(out.buffer()), sum, rounded.as_ref()]) };
        let before_norm = (feeds_products && !has_tiles).then(|| ProductInput::BeforeNorm {
            x: x.with_product_input(None),
            update: update.map(|update| update.with_product_input(None)),
            weight: self.weight.address(),
            eps: self.eps,
        });
        Ok(out.with_product_input(rounded.map(ProductInput::Rounded).or(before_norm)))
    }
}
