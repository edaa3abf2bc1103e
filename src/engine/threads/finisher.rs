//! Does what follows the end of a reply, away from the engine's thread.
//!
//! One thread tells handlers of their end, which logs and may read the ledger's files. Another renders pre-warms,
//! which takes as long as a history is, so that no reply waits for that either.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use super::limit::ReplyLimit;
use super::watchdog::Watchdog;
use crate::engine::job::{Prewarm, PrewarmRenderer, catch_panic};
use crate::engine::schedule::{EndedReply, MAX_PREWARMS, ReplyId};
use crate::{Error, Result};

/// Templates recurse, and the engine's handlers may too.
const STACK_BYTES: usize = 16 << 20;

/// Dropping a finisher waits until every handler has been told, and skips the pre-warms that are left.
pub struct Finisher {
    replies: Option<flume::Sender<EndedReply>>,
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work).map_err(Error::load)
}

impl Finisher {
    /// `report` is called once for each reply, with its pre-warm if it has one.
    pub fn start(
        limit: Arc<ReplyLimit>,
        watchdog: Arc<Watchdog>,
        report: impl Fn(ReplyId, Option<Prewarm>) + Clone + Send + 'static,
    ) -> Result<Self> {
        let (replies, ended) = flume::unbounded::<EndedReply>();
        let (prewarms, unrendered) = flume::bounded::<(ReplyId, PrewarmRenderer)>(MAX_PREWARMS);
        let is_stopping = Arc::<AtomicBool>::default();

        let finisher = spawn("finisher", {
            let report = report.clone();
            move || {
                for reply in ended {
                    // The place is freed first, as the caller may send its next request the moment that it hears.
                    limit.release();
                    let id = reply.id;
                    let renderer = watchdog.watch(|| finish(reply));
                    let is_queued = renderer.is_some_and(|render| prewarms.try_send((id, render)).is_ok());
                    if !is_queued {
                        report(id, None);
                    }
                }
            }
        })?;
        let renderer = spawn("prewarm", {
            let is_stopping = is_stopping.clone();
            move || {
                for (id, render) in unrendered.iter().take_while(|_| !is_stopping.load(Relaxed)) {
                    report(id, catch_panic(|| Ok(render())).unwrap_or(None));
                }
            }
        })?;
        Ok(Self { replies: Some(replies), is_stopping, threads: vec![finisher, renderer] })
    }

    pub fn submit(&self, reply: EndedReply) {
        if let Some(replies) = &self.replies {
            _ = replies.send(reply);
        }
    }
}

fn finish(reply: EndedReply) -> Option<PrewarmRenderer> {
    if let Err(error @ Error::Compute(_)) = &reply.result {
        tracing::error!("a request failed: {error}");
    }
    catch_panic(|| Ok(reply.handler.finish(reply.result))).ok()?
}

impl Drop for Finisher {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.replies = None;
        for thread in self.threads.drain(..) {
            // A panic has been reported by the thread itself.
            _ = thread.join();
        }
    }
}
