//! From logits to events.
//!
//! For each token, `reply` has `sampling` draw one, within what `guided` and its `grammar` allow, and `output`
//! turns it into events.

mod grammar;
mod guided;
mod output;
mod reply;
mod sampling;
mod vocabulary;

pub use guided::Guide;
pub use reply::{ReplyDecoder, ReplySource};
pub use sampling::{Sampler, defaults as sampling_defaults};
pub use vocabulary::Vocabulary;
