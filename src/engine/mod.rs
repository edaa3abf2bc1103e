//! The one thread that owns the model and its KV cache. It knows tokens, and nothing of text.

mod metrics;
mod pages;
mod pulse;
mod scheduler;
mod sequence;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use ruminate_models::Model;

pub use metrics::Metrics;
pub use sequence::{Client, Cost, Job, Prewarm};

use crate::cache::Disk;
use crate::{Error, Result};
use pages::Pages;
use pulse::Pulse;
use scheduler::Scheduler;

#[derive(Clone, Copy)]
pub struct EngineConfig {
    pub pages: usize,
    pub prefill_chunk: usize,
    pub max_running: usize,
    pub max_queue: usize,
}

enum Command {
    Run(Job),
    /// Dropped once no work is left, in the background either.
    AwaitIdle(flume::Sender<()>),
    Stop,
}

pub struct Engine {
    /// `None` once the thread has ended, however it did.
    commands: Arc<Mutex<Option<flume::Sender<Command>>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    config: EngineConfig,
    pulse: Arc<Pulse>,
    pub metrics: Arc<Metrics>,
}

/// Closes with the thread, and drops the commands in it so that nobody waits for them.
struct Mailbox {
    commands: Arc<Mutex<Option<flume::Sender<Command>>>>,
    inbox: flume::Receiver<Command>,
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.commands.lock().take();
        self.inbox.drain().for_each(drop);
    }
}

impl Engine {
    pub fn start(model: Model, disk: Option<Arc<Disk>>, config: EngineConfig) -> Result<Self> {
        let ((commands, inbox), metrics) = (flume::unbounded(), Arc::<Metrics>::default());
        let commands = Arc::new(Mutex::new(Some(commands)));
        let mailbox = Mailbox { commands: commands.clone(), inbox };
        let pages = Pages::new(model.new_cache(config.pages).map_err(Error::load)?, config.pages, disk);
        let scheduler = Scheduler::new(model, pages, config, metrics.clone());
        let thread = std::thread::Builder::new().name("engine".into()).stack_size(16 << 20);
        let pulse = Arc::<Pulse>::default();
        let watched = pulse.clone();
        let thread =
            thread.spawn(move || scheduler.run(&{ mailbox }.inbox, &watched)).map_err(Error::load)?;
        Ok(Self { commands, thread: Mutex::new(Some(thread)), config, pulse, metrics })
    }

    /// Queues the choices of one request, all or none.
    pub fn submit_all(&self, jobs: Vec<Job>) -> Result<()> {
        if !self.is_alive() {
            return Err(Error::Stopped);
        }
        let room = self.config.max_running.saturating_add(self.config.max_queue) as u64;
        let count = jobs.len() as u64;
        if count > room {
            let fix = "ask for fewer, or restart with a larger `--max-queue`";
            return Err(Error::invalid("n", format_args!("asks for {count} replies, but {room} fit; {fix}")));
        }
        self.metrics
            .open
            .fetch_update(Relaxed, Relaxed, |open| (open + count <= room).then_some(open + count))
            .map_err(|_| Error::Busy)?;
        jobs.into_iter().try_for_each(|job| self.send(Command::Run(job)))
    }

    /// Replies that are running or waiting.
    pub fn open_requests(&self) -> usize {
        self.metrics.open.load(Relaxed) as usize
    }

    /// False once the thread has ended, or is stuck in a step.
    pub fn is_stepping(&self) -> bool {
        self.is_alive() && !self.pulse.is_stuck(std::time::Instant::now())
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commands.lock().as_ref().and_then(|commands| commands.send(command).ok()).ok_or(Error::Stopped)
    }

    pub fn is_alive(&self) -> bool {
        self.commands.lock().is_some()
    }

    pub fn await_idle(&self) {
        let (idle, wait) = flume::bounded(1);
        drop(self.send(Command::AwaitIdle(idle)));
        wait.recv().ok();
    }

    /// Ends every open request with an error, and returns when the disk tier is up to date.
    pub fn stop(&self) {
        drop(self.send(Command::Stop));
        // A panic has been reported by the thread itself.
        self.thread.lock().take().map(JoinHandle::join);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}
