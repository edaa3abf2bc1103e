//! Threads for the work that blocks: parsing, rendering, tokenising and compiling grammars.
//!
//! Invariant: slow work waits only behind its own kind, so a plain chat never waits for a grammar or a huge body.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::error::{ApiError, Result};

/// From this size on, a body may take a second to tokenise.
const LARGE_BODY_BYTES: usize = 1 << 20;

/// Runs at most a fixed number of closures at once, on tokio's blocking threads.
pub struct BlockingPool(Arc<Semaphore>);

impl BlockingPool {
    fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// If the caller leaves while it waits for its turn, the work is never done.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let permit = self.0.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(ApiError::internal)
    }
}

pub struct BlockingPools {
    plain: BlockingPool,
    large: BlockingPool,
    /// Grammar threads mostly wait for the library's compiler. There are many, so that a cached grammar gets past.
    grammar: BlockingPool,
    /// For the wait until earlier requests are in the engine. They need the other pools, and perhaps a switch.
    pub arrivals: BlockingPool,
    /// Forgetting holds a lease, which that switch waits for, so it must not queue behind such a wait.
    pub forgetting: BlockingPool,
    /// Colouring an answer's code may take a second.
    pub page: BlockingPool,
}

impl Default for BlockingPools {
    fn default() -> Self {
        Self {
            plain: BlockingPool::new(4),
            large: BlockingPool::new(2),
            grammar: BlockingPool::new(16),
            arrivals: BlockingPool::new(4),
            forgetting: BlockingPool::new(4),
            page: BlockingPool::new(2),
        }
    }
}

impl BlockingPools {
    pub fn choose(&self, body_bytes: usize, needs_grammar: bool) -> &BlockingPool {
        if needs_grammar {
            &self.grammar
        } else if body_bytes >= LARGE_BODY_BYTES {
            &self.large
        } else {
            &self.plain
        }
    }
}
