//! Puts a request's messages in one form, and identifies each point in their history by a chained hash.

mod conversation;
mod hash;
mod normalize;

pub use conversation::{Conversation, ConversationDefaults};
#[cfg(feature = "cli")]
pub use normalize::lift_inline_reasoning;
