//! Threads for the work that blocks: parsing, rendering, tokenising and compiling grammars.
//!
//! Invariant: slow work waits only behind its own kind, so a plain chat never waits for a grammar or a huge body.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::error::{ApiError, Result};

/// From this size on, a body may take a second to tokenise.
const LARGE_BODY_BYTES: usize = 1 << 20;

pub struct Lane(Arc<Semaphore>);

impl Lane {
    fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// If the caller leaves while it waits for its turn, the work is never done.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let turn = self.0.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let task = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        task.await.map_err(ApiError::internal)
    }
}

pub struct Lanes {
    plain: Lane,
    large: Lane,
    /// These threads mostly wait for the library's compiler. There are many, so that a cached grammar gets past.
    grammar: Lane,
}

impl Default for Lanes {
    fn default() -> Self {
        Self { plain: Lane::new(4), large: Lane::new(2), grammar: Lane::new(16) }
    }
}

impl Lanes {
    pub fn choose(&self, body_bytes: usize, needs_grammar: bool) -> &Lane {
        if needs_grammar {
            &self.grammar
        } else if body_bytes >= LARGE_BODY_BYTES {
            &self.large
        } else {
            &self.plain
        }
    }
}
