//! Runs each op on seeded random inputs, and compares it with its portable body on the CPU.

mod attention;
mod case;
mod cases;
mod delta;
#[cfg(test)]
mod delta_tests;
mod products;
mod random;
mod rows;
mod start;
mod streams;
#[cfg(test)]
mod tests;

pub use case::{Case, Verdict};
pub use cases::cases;
#[doc(hidden)]
pub use random::random_matrix;
pub use start::before_loading;
