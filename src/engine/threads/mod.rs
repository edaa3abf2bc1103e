//! The engine's threads, and the handle through which all other threads reach them.

mod finisher;
mod handle;
mod limit;
mod watchdog;
mod worker;

pub use handle::Engine;
