//! Puts a request's messages in one form, and identifies each point in their history by a chained hash.
//!
//! Where changes are appended, `revision_chain` finds the conversation that a request continues, and `append` rewrites the
//! request as that conversation's first head and its changes.

mod append;
mod conversation;
mod hash;
mod normalize;
mod revision_chain;
mod text_edit;

pub use conversation::{Conversation, ConversationDefaults, ThinkingSettings};
#[cfg(feature = "cli")]
pub use normalize::lift_inline_reasoning;
pub use text_edit::describe_edit;
