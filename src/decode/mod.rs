//! From logits to events: sampling, constraints, text and the end of a reply.

mod forced;
mod grammar;
mod responder;
mod sampler;
mod steering;
mod text;
mod transcript;
mod vocabulary;

pub use responder::{Responder, Source};
pub use sampler::Sampler;
pub use steering::Steering;
pub use vocabulary::Vocabulary;
