//! A way to follow every chat, whatever its protocol.

use crate::{ChatRequest, Reply, Runtime};

/// Gets the reply of a request's first choice, before the client hears of its end. A cancelled reply never comes.
pub type ReplyWatcher = Box<dyn FnOnce(&Reply) + Send>;

/// Both calls are made off the async threads, so they may block.
pub trait ChatWatcher: Send + Sync {
    /// Sees a request before it starts, and may change it.
    fn begin(&self, runtime: &Runtime, request: &mut ChatRequest) -> Option<ReplyWatcher>;
}
