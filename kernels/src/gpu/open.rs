//! Opens the GPU that `--device` names.

use candle_core::{Result, bail};

use super::queue::Gpu;
use crate::options::DeviceChoice;

/// The GPU that `choice` names, or `None` for the CPU.
pub fn open(choice: DeviceChoice) -> Result<Option<Gpu>> {
    match choice {
        DeviceChoice::Cpu => Ok(None),
        DeviceChoice::Cuda(ordinal) => open_cuda(ordinal).map(Some),
        DeviceChoice::Metal => open_metal().map(Some),
        DeviceChoice::Auto => {
            let gpu = if cfg!(feature = "cuda") {
                // A card may be too old, or held by another program.
                open_cuda(0).or_else(|error| {
                    (1..cuda_device_count()).find_map(|other| open_cuda(other).ok()).ok_or(error)
                })
            } else if cfg!(feature = "metal") {
                open_metal()
            } else {
                return Ok(None);
            };
            Ok(gpu.inspect_err(|error| tracing::warn!("using the CPU, as {}", cause(error))).ok())
        }
    }
}

/// Every CUDA device besides `first` that can be opened.
pub fn open_other_cards(first: &Gpu) -> Vec<Gpu> {
    let others = (0..cuda_device_count()).filter(|ordinal| first.id() != format!("cuda:{ordinal}"));
    others.filter_map(|ordinal| open_cuda(ordinal).ok()).collect()
}

/// The number of CUDA devices, which is zero without a driver or in a build without CUDA.
pub fn cuda_device_count() -> usize {
    #[cfg(feature = "cuda")]
    return super::driver::cuda::count().unwrap_or(0);
    #[cfg(not(feature = "cuda"))]
    0
}

#[cfg(feature = "cuda")]
pub fn open_cuda(ordinal: usize) -> Result<Gpu> {
    match super::driver::cuda::Cuda::open(ordinal) {
        Ok((info, driver)) => Gpu::new(info, Box::new(driver)),
        Err(error) => bail!(
            "CUDA device {ordinal} cannot be opened ({}); check `nvidia-smi`, or use `--device cpu`",
            cause(&error)
        ),
    }
}

#[cfg(not(feature = "cuda"))]
pub fn open_cuda(_ordinal: usize) -> Result<Gpu> {
    bail!("this build has no CUDA support; build with `--features cuda`, or use `--device cpu`")
}

#[cfg(feature = "metal")]
fn open_metal() -> Result<Gpu> {
    match super::driver::metal::native::open() {
        Ok((info, driver)) => Gpu::new(info, Box::new(driver)),
        Err(error) => bail!("the Metal device cannot be opened ({}); use `--device cpu`", cause(&error)),
    }
}

#[cfg(all(feature = "emulated-metal", not(feature = "metal")))]
fn open_metal() -> Result<Gpu> {
    let (info, driver) = super::driver::metal::emulated::open()?;
    Gpu::new(info, Box::new(driver))
}

#[cfg(not(any(feature = "metal", feature = "emulated-metal")))]
fn open_metal() -> Result<Gpu> {
    bail!("this build has no Metal support; build on a Mac, or use `--device cpu`")
}

/// An error's text, without the backtrace that candle may append.
fn cause(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}
