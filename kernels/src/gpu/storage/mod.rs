//! Tensors, the KV cache, recurrent state and a step's metadata, in a GPU's memory.

mod gather;
mod kv;
mod recurrent;
mod replay;
mod step;
mod tensor;

pub use kv::DeviceRows;
pub use recurrent::DeviceStates;
pub use replay::DevicePass;
pub use step::{DeviceStep, LongSpan};
pub use tensor::{DeviceTensor, ProductInput};
