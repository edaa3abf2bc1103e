//! Does what follows the end of a reply, away from the engine's thread.
//!
//! One thread tells clients of their end, which logs and may read the ledger's files. Another renders pre-warms,
//! which takes as long as a history is, so that no client waits for that either.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use super::job::{Prewarm, contained};
use super::pulse::Pulse;
use super::queue::MAX_PREWARMS;
use super::quota::Quota;
use super::scheduler::Ended;
use crate::cache::Path;
use crate::{Error, Result};

/// Templates recurse, and the engine's clients may too.
const STACK_BYTES: usize = 16 << 20;

/// The tokens to pre-warm after a reply, if any, and the path for them.
pub type Closed = Option<(Vec<u32>, Path)>;

/// Dropping it waits until every client has been told, and skips the pre-warms that are left.
pub struct Closer {
    replies: Option<flume::Sender<Ended>>,
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work).map_err(Error::load)
}

impl Closer {
    /// `report` is called once for each reply.
    pub fn start(
        quota: Arc<Quota>,
        pulse: Arc<Pulse>,
        report: impl Fn(Closed) + Clone + Send + 'static,
    ) -> Result<Self> {
        let (replies, ended) = flume::unbounded();
        let (prewarms, unrendered) = flume::bounded::<(Prewarm, Path)>(MAX_PREWARMS);
        let is_stopping = Arc::<AtomicBool>::default();

        let closer = spawn("closer", {
            let report = report.clone();
            move || {
                for reply in ended {
                    // First, as the client may send its next request the moment that it hears.
                    quota.give_back();
                    let prewarm = pulse.watch(|| finish(reply));
                    let is_queued = prewarm.is_some_and(|prewarm| prewarms.try_send(prewarm).is_ok());
                    if !is_queued {
                        report(None);
                    }
                }
            }
        })?;
        let renderer = spawn("prewarm", {
            let is_stopping = is_stopping.clone();
            move || {
                for (render, path) in unrendered.iter().take_while(|_| !is_stopping.load(Relaxed)) {
                    let tokens = contained(|| Ok(render())).unwrap_or(None);
                    report(tokens.map(|tokens| (tokens, path)));
                }
            }
        })?;
        Ok(Self { replies: Some(replies), is_stopping, threads: vec![closer, renderer] })
    }

    pub fn close(&self, reply: Ended) {
        if let Some(replies) = &self.replies {
            _ = replies.send(reply);
        }
    }
}

fn finish(reply: Ended) -> Option<(Prewarm, Path)> {
    if let Err(error @ Error::Compute(_)) = &reply.outcome {
        tracing::error!("a request failed: {error}");
    }
    let prewarm = contained(|| Ok(reply.client.finish(reply.outcome))).ok()??;
    Some((prewarm, reply.prewarm_path))
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.replies = None;
        for thread in self.threads.drain(..) {
            // A panic has been reported by the thread itself.
            _ = thread.join();
        }
    }
}
