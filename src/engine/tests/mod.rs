//! The scheduler and its threads, on a fake model. Time is counted in steps, so nothing here depends on speed.

mod draft_policy;
mod drafts;
mod eviction;
mod fairness;
mod fake;
mod faults;
mod harness;
pub mod oracle;
mod prewarms;
mod restores;
mod simulation;
mod snapshots;
mod threads;
