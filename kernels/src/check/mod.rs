//! Runs each op on seeded random inputs, and compares it with its portable implementation on the CPU: in the
//! tests, in `ruminate doctor`, and before a model is loaded on a GPU.

mod case;
mod cases;
mod random;
mod startup;
#[cfg(test)]
mod tests;

pub use case::{Case, CheckResult};
pub use cases::{ExpertsShape, LatentShape, MatrixShape, ModelNeeds, cases};
#[doc(hidden)]
pub use random::random_matrix;
pub use startup::before_loading;
