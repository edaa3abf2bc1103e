//! Launches the pooling of an indexer's cached keys (`source/indexer.h`).

use candle_core::{Result, bail};

use crate::gpu::args;
use crate::gpu::driver::{Kernel, THREADS};
use crate::gpu::queue::{DeviceBuffer, Gpu};
use crate::gpu::storage::{DeviceRows, DeviceStep, DeviceTensor};

pub struct DeviceKeyPools {
    position_bias: DeviceBuffer,
    size: usize,
    width: usize,
}

impl DeviceKeyPools {
    /// `position_bias` is `[size, width]`.
    pub fn new(gpu: &Gpu, position_bias: &[f32], size: usize) -> Result<Self> {
        Ok(Self { position_bias: gpu.constant(position_bias)?, size, width: position_bias.len() / size })
    }

    /// `own_keys`, with the key of its pool for each token that completes one.
    pub fn forward(
        &self,
        own_keys: &DeviceTensor,
        keys: &DeviceRows,
        gates: &DeviceRows,
        step: &DeviceStep,
    ) -> Result<DeviceTensor> {
        let gpu = self.position_bias.gpu();
        let keys = keys.args(step)?;
        let gates = gates.args(step)?;
        let fits = own_keys.by_head() == (step.tokens(), 1, self.width)
            && [keys, gates].iter().all(|cache| cache.heads == 1 && cache.width as usize == self.width)
            && step.gpu() == gpu;
        if !fits {
            bail!("keys of {:?} do not fit the step, their cache or their pools", own_keys.shape());
        }
        let out = DeviceTensor::empty(gpu, own_keys.shape())?;
        let args = args::Pools {
            own_keys: own_keys.rows(),
            keys,
            gates,
            bias: self.position_bias.address(),
            step: step.address(),
            out: out.buffer().address(),
            tokens: step.tokens() as u32,
            size: self.size as u32,
        };
        // SAFETY: the shapes and the pages were checked, and `out` was made to fit.
        unsafe { gpu.launch(Kernel::PoolKeys, out.shape().elem_count().div_ceil(THREADS), 0, args) };
        Ok(out)
    }
}
