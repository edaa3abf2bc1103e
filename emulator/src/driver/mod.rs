//! The driver behind the C entry points: devices, modules, streams and graphs.
//!
//! Invariant: work that is not being captured finishes before its call returns, so streams need no queues.
//! No handle is used twice, so a stale one is always refused.

mod calls;
mod error;
mod function;
mod graph;
mod handle;
mod limits;
mod pinned;
mod state;

pub use error::{CuResult, Error, Result, misuse};
pub use handle::Handle;
pub use limits::DRIVER_VERSION;
pub use state::EmulatedDriver;
