//! The engine's thread: it takes commands, makes steps, and sleeps when there is nothing to do.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::finisher::{Finisher, PrewarmJob};
use super::watchdog::Watchdog;
use crate::engine::job::Job;
use crate::engine::schedule::{EndedReply, Scheduler};

/// How often an engine with nothing else to do sees whether the disk can take more pages.
const DISK_POLL: Duration = Duration::from_millis(5);

pub enum EngineCommand {
    /// The replies of one request, and when it arrived.
    Run(Vec<Job>, Instant),
    /// The finisher is done with one reply.
    Finished(Option<PrewarmJob>),
    /// The sender is dropped once no work is left, background work included.
    AwaitIdle(flume::Sender<()>),
    Stop,
}

pub struct Worker {
    scheduler: Scheduler,
    finisher: Finisher,
    watchdog: Arc<Watchdog>,
    /// Replies that the finisher has yet to report on.
    finishing: usize,
    idle_watchers: Vec<flume::Sender<()>>,
}

impl Worker {
    pub fn new(scheduler: Scheduler, finisher: Finisher, watchdog: Arc<Watchdog>) -> Self {
        Self { scheduler, finisher, watchdog, finishing: 0, idle_watchers: Vec::new() }
    }

    pub fn run(mut self, inbox: &flume::Receiver<EngineCommand>) {
        while self.take_commands(inbox).is_continue() {
            let ended = self.watchdog.watch(|| {
                let ended = self.scheduler.step();
                self.scheduler.cache.save_some();
                ended
            });
            self.finish(ended);
        }
        let ended = self.scheduler.stop();
        self.finish(ended);
        // The finisher ends first, as the last replies still go into the ledger.
        drop(self.finisher);
        self.scheduler.cache.save_all();
    }

    fn take_commands(&mut self, inbox: &flume::Receiver<EngineCommand>) -> ControlFlow<()> {
        let first = if self.scheduler.queue.sequences.is_empty() { self.sleep(inbox) } else { None };
        for command in first.into_iter().chain(inbox.drain()) {
            match command {
                EngineCommand::Run(jobs, arrived) => self.scheduler.queue.push_request(jobs, arrived),
                EngineCommand::Finished(prewarm) => {
                    self.finishing -= 1;
                    if let Some(PrewarmJob { tokens, path }) = prewarm {
                        self.scheduler.queue.push_prewarm(tokens, path);
                    }
                }
                EngineCommand::AwaitIdle(watcher) => self.idle_watchers.push(watcher),
                EngineCommand::Stop => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    fn sleep(&mut self, inbox: &flume::Receiver<EngineCommand>) -> Option<EngineCommand> {
        if self.scheduler.cache.has_unsaved() {
            return inbox.recv_timeout(DISK_POLL).ok();
        }
        if self.finishing == 0 {
            #[cfg(any(test, debug_assertions))]
            self.scheduler.audit();
            self.idle_watchers.clear();
        }
        Some(inbox.recv().unwrap_or(EngineCommand::Stop))
    }

    /// The gauges come first, so that a caller who has heard of a reply's end never finds them behind.
    fn finish(&mut self, ended: Vec<EndedReply>) {
        self.finishing += ended.len();
        self.scheduler.publish_gauges(self.finishing);
        for reply in ended {
            self.finisher.submit(reply);
        }
    }
}
