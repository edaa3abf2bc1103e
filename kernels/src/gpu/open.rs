//! Opens the GPU that `--device` names.

use candle_core::{Result, bail};

use super::queue::Gpu;
use crate::options::DeviceChoice;

/// `None` for the CPU.
pub fn open(choice: DeviceChoice) -> Result<Option<Gpu>> {
    match choice {
        DeviceChoice::Cpu => Ok(None),
        DeviceChoice::Cuda(ordinal) => open_cuda(ordinal).map(Some),
        DeviceChoice::Metal => metal().map(Some),
        DeviceChoice::Auto => {
            let gpu = if cfg!(feature = "cuda") {
                open_cuda(0)
            } else if cfg!(feature = "metal") {
                metal()
            } else {
                return Ok(None);
            };
            Ok(gpu.inspect_err(|error| tracing::warn!("using the CPU, as {}", cause(error))).ok())
        }
    }
}

/// Every CUDA device after the first that can be used.
pub fn open_further() -> Vec<Gpu> {
    const MOST_CARDS: usize = 16;
    (1..MOST_CARDS).filter_map(|ordinal| open_cuda(ordinal).ok()).collect()
}

#[cfg(feature = "cuda")]
pub fn open_cuda(ordinal: usize) -> Result<Gpu> {
    match super::cuda::Cuda::open(ordinal) {
        Ok((card, driver)) => Gpu::new(card, Box::new(driver)),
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
fn metal() -> Result<Gpu> {
    match super::metal::Metal::open() {
        Ok((card, driver)) => Gpu::new(card, Box::new(driver)),
        Err(error) => bail!("the Metal device cannot be opened ({}); use `--device cpu`", cause(&error)),
    }
}

#[cfg(all(feature = "emulated-metal", not(feature = "metal")))]
fn metal() -> Result<Gpu> {
    let (card, driver) = super::cuda::Cuda::open_as_metal()?;
    Gpu::new(card, Box::new(driver))
}

#[cfg(not(any(feature = "metal", feature = "emulated-metal")))]
fn metal() -> Result<Gpu> {
    bail!("this build has no Metal support; build on a Mac, or use `--device cpu`")
}

/// Without the backtrace that candle may append.
fn cause(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}
