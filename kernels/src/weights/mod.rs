//! Weights as a checkpoint stores them: matrices over mapped files, and a watch for writes to those files.

mod blob;
mod mapped;
mod matrix;
mod watch;

pub use blob::Blob;
pub use matrix::Matrix;
pub use watch::{FileChanged, FileWatcher};
