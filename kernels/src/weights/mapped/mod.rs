//! Files that are read through a mapping, while other programs remain free to write to them.

#[cfg(any(target_os = "linux", target_os = "macos"))]
mod faults;
mod mapping;
mod system;

pub use mapping::{FileStamp, Mapping};
pub use system::lower_thread_priority;
