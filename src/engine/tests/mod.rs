//! The scheduler and its threads, on a fake model. Time is counted in steps, so nothing here depends on speed.

mod fairness;
mod fake;
mod faults;
mod restores;
mod rig;
mod simulation;
mod threads;
