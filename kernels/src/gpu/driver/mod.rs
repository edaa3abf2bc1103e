//! All that is asked of a device: the [`Driver`] trait, and its [`Capabilities`].
//!
//! A new kind of device needs a module here, a platform file in `source/`, and an arm in `gpu/open.rs`.
//!
//! Invariant: code outside a driver never asks who made the device. It reads the capabilities.

mod capabilities;
#[cfg(feature = "cuda")]
pub mod cuda;
mod fast_path;
#[cfg(any(feature = "cuda", test))]
mod graph_cache;
mod health;
mod kernel;
mod launch;
#[cfg(any(feature = "metal", feature = "emulated-metal", test))]
pub mod metal;
mod tuning;

use candle_core::Result;
pub use capabilities::{Capabilities, TileShape};
pub use fast_path::{FastPath, VARIABLE as FAST_PATHS_VARIABLE};
pub use health::DeviceHealth;
pub use kernel::{JobKind, Kernel, LANES, ProductKernel, THREADS, WARPS};
pub use launch::{KernelLaunch, LaunchList, Submission};
pub use tuning::Tuning;

use crate::weights::Blob;

/// An address in the GPU's memory. Zero stands for an argument that is absent.
pub type DeviceAddress = u64;

pub struct DeviceInfo {
    /// The device as `--device` spells it.
    pub id: String,
    /// The maker's name for the device.
    pub name: String,
    pub capabilities: Capabilities,
    pub health: DeviceHealth,
}

/// One GPU, with one queue: work is done in the order of the calls.
///
/// # Safety
///
/// The unsafe methods take addresses. Each range that they, or the kernels that they launch, read or write
/// must lie within one allocation of this driver that has not been freed.
pub trait Driver: Send {
    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddress>;

    /// Lets the GPU read these bytes where they lie, if it can. They are then freed like an allocation.
    fn map(&mut self, _bytes: &Blob) -> Option<DeviceAddress> {
        None
    }

    /// Waits for the queued work first.
    unsafe fn free(&mut self, address: DeviceAddress) -> Result<()>;

    /// `bytes` may be reused when this returns.
    unsafe fn upload(&mut self, to: DeviceAddress, bytes: &[u8]) -> Result<()>;

    /// Waits for the queued work first.
    unsafe fn download(&mut self, from: DeviceAddress, out: &mut [u8]) -> Result<()>;

    unsafe fn run(&mut self, submission: &Submission) -> Result<()>;

    fn wait(&mut self) -> Result<()>;

    fn available_memory(&mut self) -> Result<usize>;
}
