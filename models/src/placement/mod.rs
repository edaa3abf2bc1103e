//! Decides where each layer's attention, experts and cache go, and how large the cache is, from sizes alone.
//!
//! Invariant: a placement keeps within every device's free memory, and following an error's advice gives one.
//! Nothing here touches a device or a file, so the tests check both on thousands of machines.

mod advice;
mod assignment;
mod cache_size;
mod machine;
#[cfg(test)]
pub(crate) mod published;
mod search;
mod sizes;
#[cfg(test)]
mod tests;

pub use advice::{Advice, PlacementError, place};
pub use assignment::{DeviceUsage, LayerPlacement, MappedWeights, Placement};
pub use cache_size::{CacheBudget, CacheOptions, CacheSize, MemoryKind, size_cache};
pub use machine::{CardMemory, MachineMemory, gigabytes};
pub use search::PlacementOptions;
pub(crate) use search::fits_on_cards;
pub use sizes::{LayerSizes, ModelSizes};
