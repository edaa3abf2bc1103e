//! The flags that several commands take, and where a flag's value comes from.

mod config_file;
mod device;
mod model;
pub mod paths;
pub mod sources;
mod spellings;

pub use device::DeviceArgs;
pub use model::{ModelArgs, demo_hints};
