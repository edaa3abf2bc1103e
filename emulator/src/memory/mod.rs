//! The devices' memory, with every access checked.
//!
//! Invariant: launches run one at a time and each is ordered after the last, so the race detector remembers
//! only the running launch.

mod access;
mod address;
mod async_copies;
mod buffer;
mod host;
mod races;
mod state;
mod traffic;
mod written;
mod zeroed;

pub use address::{LOCAL, LaneAddresses, MAX_ALLOCATION, PARAMETERS, StateSpace, Window, shared_address};
pub use async_copies::AsyncCopies;
pub use races::{AccessStamp, Accessor, MAX_INSTRUCTIONS, ReadKind};
pub use state::{DeviceMemory, LaunchMemory};
pub use traffic::Traffic;
