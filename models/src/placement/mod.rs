//! Decides where each layer's attention, experts and cache go, from sizes alone.
//!
//! Invariant: a plan keeps within every device's free memory, and the advice in a refusal leads to a plan.
//! Nothing here touches a device or a file, so the tests check both on thousands of machines.

mod advice;
mod assignment;
mod cache_size;
mod machine;
mod search;
mod sizes;
#[cfg(test)]
mod tests;

pub use advice::{Advice, Refusal, plan};
pub use assignment::{Mapped, Place, Plan, Usage};
pub use cache_size::{CacheBudget, CacheOptions, CacheSize, size_cache};
pub use machine::{Card, Machine, gigabytes};
pub use search::Request;
pub use sizes::{LayerSizes, Sizes};
