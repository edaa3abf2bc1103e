//! Guided decoding: the rules that override the sampler, such as a thinking budget or a grammar.

mod forced;
mod guide;
mod loop_detector;

pub use guide::{Guide, SampleContext};
