//! Tensors, the KV cache, recurrent state and a step's metadata, in a GPU's memory.

mod gather;
mod kv;
mod recurrent;
mod step;
mod tensor;

pub use kv::DeviceRows;
pub use recurrent::DeviceStates;
pub use step::DeviceStep;
pub use tensor::DeviceTensor;
