//! Explains why a conversation that we have seen had to be prefilled again.

mod explain;
mod trace;

pub use explain::explain;
pub use trace::{MissTracker, RequestTrace, TraceDiff};
