//! The race detector. `shadow` remembers who last touched each byte, `clock` and `fences` say whether that
//! happened before a new access, and `rules` says when it had to.

mod clock;
mod fences;
mod rules;
mod shadow;

pub use clock::{AccessStamp, Accessor, MAX_INSTRUCTIONS, SyncClock};
pub use fences::Fences;
pub use rules::{RaceCheck, ReadKind};
pub use shadow::{ShadowMemory, ShadowPageTable};
