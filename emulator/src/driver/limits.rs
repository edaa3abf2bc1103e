//! The limits of an emulated device.

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// The bytes of shared memory that a block may have without opting in to more.
pub const MAX_SHARED: usize = 48 << 10;
/// The bytes that a block may opt in to: the least that any GPU since Ampere allows.
pub const MAX_SHARED_OPT_IN: usize = 99 << 10;
/// The driver is version 570: that of CUDA 12.8, which reads PTX up to this major and minor version.
pub const DRIVER_VERSION: i32 = 12080;
pub const NEWEST_PTX: (u32, u32) = (8, 7);

/// The device memory that an allocation takes. Large ones get whole pages of 2 MiB, and small ones share a page.
pub fn footprint(bytes: usize) -> usize {
    const PAGE: usize = 2 << 20;
    bytes.next_multiple_of(if bytes > PAGE / 2 { PAGE } else { 512 })
}
