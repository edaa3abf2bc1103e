//! What a reply reports when its conversation had to be prefilled again.

/// Why tokens that had been computed before were computed again.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct CacheMiss {
    /// The first message that could not be reused.
    pub message_index: usize,
    /// What happened to that message.
    pub cause: MissCause,
    /// One sentence: what differs, and what to do.
    pub detail: String,
}

/// The kinds of [`CacheMiss`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MissCause {
    /// Interleaved mode masked a finished turn's reasoning, and the cleared form was not ready.
    ReasoningCleared,
    /// The client did not send back reasoning that the mode would have kept.
    ReasoningDropped,
    /// A message was edited, removed or inserted.
    MessageChanged,
    /// The tool definitions differ.
    ToolsChanged,
    /// The effort or the thinking switch differs, in a chat format that states it first.
    EffortChanged,
    /// The cache no longer held the conversation.
    Evicted,
    /// The cache held the KV, but no snapshot of the model's recurrent state to resume from.
    NoSnapshot,
}
