//! A card's primary context.

use cudarc::driver::result as cu;
use cudarc::driver::sys;

use super::error::{DriverResult, explain};

/// It is retained until this is dropped.
pub struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

impl Context {
    pub fn retain(device: sys::CUdevice) -> DriverResult<Self> {
        // SAFETY: `device` came from the driver, and `drop` releases the context.
        Ok(Self { device, handle: unsafe { cu::primary_ctx::retain(device) }? })
    }

    pub fn bind(&self) -> DriverResult<()> {
        // SAFETY: the context is retained until `drop`.
        unsafe { cu::ctx::set_current(self.handle) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `retain` retained the context once.
        if let Err(error) = unsafe { cu::primary_ctx::release(self.device) } {
            tracing::debug!("the CUDA context was not released: {}", explain(error));
        }
    }
}
