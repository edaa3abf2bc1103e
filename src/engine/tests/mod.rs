//! The scheduler and its threads, on a fake model. Time is counted in steps, so nothing here depends on speed.

mod drafts;
mod fairness;
mod fake;
mod faults;
pub mod oracle;
mod paying;
mod restores;
mod rig;
mod simulation;
mod snapshots;
mod threads;
