//! How far a reply has got, for other threads to see while it is written.

use std::sync::Arc;

use parking_lot::Mutex;

/// A reply's counts after the engine's last step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// False while the reply waits in the queue.
    pub has_started: bool,
    /// All of the prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that the cache has supplied so far.
    pub cached_tokens: usize,
    /// The part of the prompt that has been computed so far.
    pub computed_tokens: usize,
    /// The reply's length so far.
    pub generated_tokens: usize,
}

/// Reads one reply's [`Progress`]. A watch does not keep the reply from being cancelled.
#[derive(Clone, Debug)]
pub struct ProgressWatch(Arc<Mutex<Progress>>);

impl ProgressWatch {
    pub(crate) fn new(prompt_tokens: usize) -> Self {
        Self(Arc::new(Mutex::new(Progress { prompt_tokens, ..Progress::default() })))
    }

    /// The counts at this moment. After the reply's end, they are its last.
    pub fn get(&self) -> Progress {
        *self.0.lock()
    }

    pub(crate) fn set(&self, progress: Progress) {
        *self.0.lock() = progress;
    }
}
