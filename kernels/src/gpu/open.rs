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
                open_cuda(0)
            } else if cfg!(feature = "metal") {
                open_metal()
            } else {
                return Ok(None);
            };
            Ok(gpu.inspect_err(|error| tracing::warn!("using the CPU, as {}", cause(error))).ok())
        }
    }
}

/// The GPUs that a model may use besides `first`, which is what [`open`] gave for `choice`: all that `Auto` can
/// find, and otherwise the CUDA devices with these ordinals.
pub fn open_extra(choice: DeviceChoice, first: Option<&Gpu>, ordinals: &[usize]) -> Result<Vec<Gpu>> {
    const MAX_GPUS: usize = 16;
    if choice == DeviceChoice::Auto && first.is_some() && cfg!(feature = "cuda") {
        return Ok((1..MAX_GPUS).filter_map(|ordinal| open_cuda(ordinal).ok()).collect());
    }
    ordinals.iter().map(|&ordinal| open_cuda(ordinal)).collect()
}

#[cfg(feature = "cuda")]
fn open_cuda(ordinal: usize) -> Result<Gpu> {
    match super::driver::cuda::Cuda::open(ordinal) {
        Ok((info, driver)) => Gpu::new(info, Box::new(driver)),
        Err(error) => bail!(
            "CUDA device {ordinal} cannot be opened ({}); check `nvidia-smi`, or use `--device cpu`",
            cause(&error)
        ),
    }
}

#[cfg(not(feature = "cuda"))]
fn open_cuda(_ordinal: usize) -> Result<Gpu> {
    bail!("this build has no CUDA support; build with `--features cuda`, or use `--device cpu`")
}

#[cfg(feature = "metal")]
fn open_metal() -> Result<Gpu> {
    match super::driver::metal::native::Metal::open() {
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
