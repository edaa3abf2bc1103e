//! What ops read and write: tensors, the KV cache, recurrent state and a step's metadata.
//!
//! Each lies on the host or on a GPU, in the layout that the backend's implementation of its op reads.

mod kv;
mod pass;
mod recurrent;
mod step_metadata;
mod tensor;

pub use kv::KvRows;
pub(crate) use kv::KvStore;
pub use pass::{OwnerId, run_pass};
pub use recurrent::RecurrentStates;
pub(crate) use recurrent::StateStore;
pub use step_metadata::StepMetadata;
pub(crate) use step_metadata::{KeyTile, QueryTile, SpanContext, mask};
pub use tensor::Tensor;
