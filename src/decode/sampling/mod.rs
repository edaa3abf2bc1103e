//! Draws a token by the request's settings. A new penalty or cut-off goes in `sampler`.

pub mod defaults;
mod limits;
mod sampler;

pub use sampler::{Sampler, logprobs, whole_row};
