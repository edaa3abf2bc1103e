//! The engine's thread: it takes commands, makes steps, and sleeps when there is nothing to do.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::finisher::Finisher;
use super::watchdog::Watchdog;
use crate::cache::Roots;
use crate::engine::job::{Job, Prewarm};
use crate::engine::schedule::{EndedReply, ReplyId, Scheduler};

/// How often an engine with nothing else to do sees whether the disk can take more pages.
const DISK_POLL: Duration = Duration::from_millis(5);
/// How often it sees whether a conversation has paused for long enough to have its snapshot saved.
const PAUSE_POLL: Duration = Duration::from_millis(100);

pub enum EngineCommand {
    /// The replies of one request, and when it arrived.
    Run(Vec<Job>, Instant),
    /// The finisher is done with one reply.
    Finished(ReplyId, Option<Prewarm>),
    /// The sender is used once the roots are forgotten, and dropped once no ended reply of theirs is left to record.
    Forget(Roots, flume::Sender<()>),
    /// The sender is dropped once no work is left, background work included.
    AwaitIdle(flume::Sender<()>),
    Stop,
}

pub struct Worker {
    scheduler: Scheduler,
    finisher: Finisher,
    watchdog: Arc<Watchdog>,
    idle_watchers: Vec<flume::Sender<()>>,
}

impl Worker {
    pub fn new(scheduler: Scheduler, finisher: Finisher, watchdog: Arc<Watchdog>) -> Self {
        Self { scheduler, finisher, watchdog, idle_watchers: Vec::new() }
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
                EngineCommand::Run(jobs, arrived) => self.scheduler.submit(jobs, arrived),
                EngineCommand::Finished(reply, prewarm) => self.scheduler.submit_prewarm(reply, prewarm),
                EngineCommand::Forget(roots, done) => {
                    self.scheduler.forget(roots, &done);
                    let ended = self.scheduler.take_ended();
                    self.finish(ended);
                    _ = done.send(());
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
        if self.scheduler.unrendered.len() == 0 {
            #[cfg(any(test, debug_assertions))]
            self.scheduler.audit();
            self.idle_watchers.clear();
        }
        if self.scheduler.cache.may_save_later() {
            return inbox.recv_timeout(PAUSE_POLL).ok();
        }
        Some(inbox.recv().unwrap_or(EngineCommand::Stop))
    }

    /// The gauges come first, so that a caller who has heard of a reply's end never finds them behind.
    fn finish(&mut self, ended: Vec<EndedReply>) {
        self.scheduler.publish_gauges();
        for reply in ended {
            self.finisher.submit(reply);
        }
    }
}
