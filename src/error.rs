//! The crate's one error type. Every module uses it, so it lies below them all.

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model did not load, or a request did not finish. Each message names the cause and the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files, the device or the options cannot be used.
    #[error("{0}")]
    Load(String),
    /// The request cannot be served as it stands.
    #[error("`{param}` {problem}")]
    #[non_exhaustive]
    InvalidRequest {
        /// The field at fault.
        param: String,
        /// What is wrong with the field.
        problem: String,
    },
    /// The prompt leaves no room for a reply.
    // Agents match on the first two clauses to start compacting their history.
    #[error(
        "This model's maximum context length is {capacity} tokens; prompt is too long: {prompt} tokens > \
         {capacity} maximum. Shorten the history, or restart with a larger `--ctx`"
    )]
    #[non_exhaustive]
    PromptTooLong {
        /// The prompt's tokens, and one for the reply if the prompt alone just fits.
        prompt: usize,
        /// The context length.
        capacity: usize,
    },
    /// The queue is full.
    #[error("too many requests are waiting; try again shortly, or restart with a larger `--max-queue`")]
    Busy,
    /// The computation failed for this request. Others go on.
    #[error("{0}")]
    Compute(String),
    /// A file of the model no longer holds what was loaded. Every request fails until the model is loaded again.
    #[error("{0}")]
    ModelChanged(String),
    /// A GPU has failed in a way that only a new process recovers from. Every request fails from now on.
    #[error("{0}")]
    DeviceLost(String),
    /// The engine has shut down.
    #[error("the engine has stopped; send the request again once the server is back")]
    Stopped,
}

impl Error {
    pub(crate) fn model_changed(cause: impl ToString) -> Self {
        Self::ModelChanged(cause.to_string())
    }

    pub(crate) fn invalid(param: impl Into<String>, problem: impl ToString) -> Self {
        Self::InvalidRequest { param: param.into(), problem: problem.to_string() }
    }

    pub(crate) fn load(cause: impl ToString) -> Self {
        Self::Load(cause.to_string())
    }

    pub(crate) fn compute(cause: impl ToString) -> Self {
        Self::Compute(cause.to_string())
    }
}
