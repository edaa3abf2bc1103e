//! Runs the Metal source, compiled to the PTX that `RUMINATE_METAL_PTX` names, within Metal's limits.

use std::ffi::CString;

use candle_core::{Error, Result, bail};

use super::capabilities;
use crate::gpu::driver::DeviceInfo;
use crate::gpu::driver::cuda::Cuda;

/// The threadgroup memory of Apple silicon.
const MAX_SHARED_BYTES: usize = 32 << 10;

pub fn open() -> Result<(DeviceInfo, Cuda)> {
    let Some(path) = std::env::var_os("RUMINATE_METAL_PTX") else {
        bail!("this build has no Metal support but that of `scripts/emulate metal`; use `--device cpu`")
    };
    let ptx = CString::new(std::fs::read(path)?).map_err(Error::wrap)?;
    let (cuda, driver) = Cuda::open_with(0, &ptx)?;
    let capabilities = capabilities(cuda.capabilities.multiprocessors, MAX_SHARED_BYTES);
    Ok((DeviceInfo { id: "metal".into(), name: cuda.name, capabilities }, driver))
}
