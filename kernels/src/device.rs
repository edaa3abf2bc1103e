//! Opens a device, and asks it how much memory is free.

use candle_core::utils::{cuda_is_available, metal_is_available};
use candle_core::{Device, Result, bail};

use crate::options::DeviceChoice;

pub fn open(choice: DeviceChoice) -> Result<Device> {
    match choice {
        DeviceChoice::Cpu => Ok(Device::Cpu),
        DeviceChoice::Auto => {
            let gpu = if cuda_is_available() {
                DeviceChoice::Cuda(0)
            } else if metal_is_available() {
                DeviceChoice::Metal
            } else {
                return Ok(Device::Cpu);
            };
            open(gpu).or_else(|error| {
                tracing::warn!("using the CPU, as {error}");
                Ok(Device::Cpu)
            })
        }
        DeviceChoice::Cuda(_) if !cuda_is_available() => {
            bail!("this build has no CUDA support; build with `--features cuda`, or use `--device cpu`")
        }
        DeviceChoice::Metal if !metal_is_available() => {
            bail!("this build has no Metal support; build on a Mac, or use `--device cpu`")
        }
        DeviceChoice::Cuda(ordinal) => Device::new_cuda(ordinal).or_else(|error| {
            bail!(
                "CUDA device {ordinal} cannot be opened ({}); check `nvidia-smi`, or use `--device cpu`",
                cause(&error)
            )
        }),
        DeviceChoice::Metal => Device::new_metal(0).or_else(|error| {
            bail!("the Metal device cannot be opened ({}); use `--device cpu`", cause(&error))
        }),
    }
}

/// Without the backtrace that candle may append.
fn cause(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

/// `None` for the CPU.
pub fn available_memory(device: &Device) -> Result<Option<usize>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => {
            use candle_core::Error;
            device.cuda_stream().context().bind_to_thread().map_err(Error::wrap)?;
            let (free, _total) =
                candle_core::cuda::cudarc::driver::result::mem_get_info().map_err(Error::wrap)?;
            Ok(Some(free))
        }
        #[cfg(feature = "metal")]
        Device::Metal(device) => {
            let device = device.metal_device();
            Ok(Some(
                device.recommended_max_working_set_size().saturating_sub(device.current_allocated_size()),
            ))
        }
        _ => Ok(None),
    }
}
