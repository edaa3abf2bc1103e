//! The limits of an emulated device.

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// The bytes of shared memory that a block may have without opting in to more.
pub const MAX_SHARED: usize = 48 << 10;
/// The bytes that a block may opt in to: the least that any GPU since Ampere allows.
pub const MAX_SHARED_OPT_IN: usize = 99 << 10;
