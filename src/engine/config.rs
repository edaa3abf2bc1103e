#[derive(Clone, Copy)]
pub struct EngineConfig {
    /// The size of the KV cache. Any one sequence must fit in it.
    pub pages: usize,
    /// Prompt tokens in one step.
    pub prefill_chunk: usize,
    /// Replies that are written at once.
    pub max_running: usize,
    /// Replies that may wait beyond those.
    pub max_queue: usize,
    /// The length of every draft. By default each is as long as pays.
    pub draft_tokens: Option<usize>,
}
