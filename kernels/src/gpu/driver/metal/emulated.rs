//! Runs the Metal source, compiled to the PTX that `RUMINATE_METAL_PTX` names, within Metal's limits.

use candle_core::{Result, bail};

use super::capabilities;
use crate::gpu::driver::DeviceInfo;
use crate::gpu::driver::cuda::Cuda;

/// The threadgroup memory of Apple silicon.
const MAX_SHARED_BYTES: usize = 32 << 10;

pub fn open() -> Result<(DeviceInfo, Cuda)> {
    let Some(path) = std::env::var_os("RUMINATE_METAL_PTX") else {
        bail!("this build has no Metal support but that of `scripts/emulate metal`; use `--device cpu`")
    };
    let (cuda, driver) = Cuda::open(0, Some(&path))?;
    let capabilities = capabilities(cuda.capabilities.multiprocessors, MAX_SHARED_BYTES);
    Ok((DeviceInfo { id: "metal".into(), capabilities, ..cuda }, driver))
}
