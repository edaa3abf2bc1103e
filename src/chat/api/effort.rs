//! The levels of reasoning effort.

/// How hard to think. A chat format takes the nearest level that it has, and most have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Effort {
    /// The least.
    Low,
    /// Qwen3.8's middle level.
    Medium,
    /// GLM-5.2's lower level.
    High,
    /// The most, and GLM's default.
    Max,
}
