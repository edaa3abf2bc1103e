//! The engine's thread: it takes commands, makes steps, and sleeps when there is nothing to do.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::closer::{Closed, Closer};
use super::job::Job;
use super::pulse::Pulse;
use super::scheduler::{Ended, Scheduler};

/// How often an engine with nothing else to do sees whether the disk can take more pages.
const DISK_POLL: Duration = Duration::from_millis(5);

pub enum Command {
    /// The replies of one request, and when it arrived.
    Run(Vec<Job>, Instant),
    Closed(Closed),
    /// Dropped once no work is left, in the background either.
    AwaitIdle(flume::Sender<()>),
    Stop,
}

pub struct Worker {
    scheduler: Scheduler,
    closer: Closer,
    pulse: Arc<Pulse>,
    /// Replies that the closer has yet to report on.
    closing: usize,
    idle_watchers: Vec<flume::Sender<()>>,
}

impl Worker {
    pub fn new(scheduler: Scheduler, closer: Closer, pulse: Arc<Pulse>) -> Self {
        Self { scheduler, closer, pulse, closing: 0, idle_watchers: Vec::new() }
    }

    pub fn run(mut self, inbox: &flume::Receiver<Command>) {
        while self.take_commands(inbox).is_continue() {
            let ended = self.pulse.watch(|| {
                let ended = self.scheduler.step();
                self.scheduler.pages.save_some();
                ended
            });
            self.close(ended);
        }
        let ended = self.scheduler.stop();
        self.close(ended);
        // First, as the last replies still go into the ledger.
        drop(self.closer);
        self.scheduler.pages.save_all();
    }

    fn take_commands(&mut self, inbox: &flume::Receiver<Command>) -> ControlFlow<()> {
        let first = if self.scheduler.queue.sequences.is_empty() { self.sleep(inbox) } else { None };
        for command in first.into_iter().chain(inbox.drain()) {
            match command {
                Command::Run(jobs, arrived) => self.scheduler.queue.push_request(jobs, arrived),
                Command::Closed(prewarm) => {
                    self.closing -= 1;
                    if let Some((tokens, path)) = prewarm {
                        self.scheduler.queue.push_prewarm(tokens, path);
                    }
                }
                Command::AwaitIdle(watcher) => self.idle_watchers.push(watcher),
                Command::Stop => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    fn sleep(&mut self, inbox: &flume::Receiver<Command>) -> Option<Command> {
        if self.scheduler.pages.has_unsaved() {
            return inbox.recv_timeout(DISK_POLL).ok();
        }
        if self.closing == 0 {
            #[cfg(any(test, debug_assertions))]
            self.scheduler.audit();
            self.idle_watchers.clear();
        }
        Some(inbox.recv().unwrap_or(Command::Stop))
    }

    /// The gauges come first, so that a client who has heard of its end never finds them behind.
    fn close(&mut self, ended: Vec<Ended>) {
        self.closing += ended.len();
        self.scheduler.publish(self.closing);
        for reply in ended {
            self.closer.close(reply);
        }
    }
}
