//! Snapshots of a hybrid model's recurrent state. Such state cannot be cut back to an earlier token, so a
//! request can resume only where a snapshot was kept.

mod point;
mod save_budget;
mod slots;
#[cfg(test)]
mod tests;

pub use point::{Prefix, SnapshotPoint};
pub use save_budget::{SaveBudget, SaveMoment};
pub use slots::{SlotId, Snapshots, StateHandle};
