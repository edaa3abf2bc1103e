//! The public types that a [`Runtime`](crate::Runtime) takes and gives. Those of a conversation are in `chat/`.

mod completion;
mod info;
mod options;
mod progress;
mod reply;

pub use completion::{Choices, CompletionRequest};
pub use info::{Info, Stats};
pub use options::{Draft, Options};
pub use progress::{Progress, ProgressWatch};
pub use reply::ReplyStream;
