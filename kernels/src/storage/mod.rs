//! What ops read and write: tensors, the KV cache, recurrent state and a step's metadata.
//!
//! Each lies on the host or on a GPU, in the layout that the backend's implementation of its op reads.

mod kv;
mod recurrent;
mod step_metadata;
mod tensor;

pub use kv::KvRows;
pub(crate) use kv::Store;
pub(crate) use recurrent::StateStore;
pub use recurrent::States;
pub use step_metadata::PreparedStep;
pub(crate) use step_metadata::{Context, KeyTile, QueryTile, mask};
pub use tensor::Tensor;
