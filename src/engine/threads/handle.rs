//! The engine as other threads see it.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;
use ruminate_kernels::FileWatcher;
use ruminate_models::Model;

use super::finisher::{Finisher, spawn};
use super::limit::ReplyLimit;
use super::watchdog::Watchdog;
use super::worker::{EngineCommand, Worker};
use crate::cache::{DiskCache, Roots};
use crate::engine::config::EngineConfig;
use crate::engine::forward::{DeviceWatcher, Forward, LoadedModel};
use crate::engine::job::Job;
use crate::engine::memory::CacheManager;
use crate::engine::metrics::EngineMetrics;
use crate::engine::schedule::Scheduler;
use crate::images::ImageEncoder;
use crate::{Error, Result};

/// The sender is `None` once the thread has ended, however it did.
type CommandSender = Arc<Mutex<Option<flume::Sender<EngineCommand>>>>;

pub struct Engine {
    commands: CommandSender,
    thread: Mutex<Option<JoinHandle<()>>>,
    limit: Arc<ReplyLimit>,
    /// One for each thread that every reply depends on: the worker and the finisher.
    watchdogs: [Arc<Watchdog>; 2],
    /// The model's files, if it has any.
    files: Option<Arc<FileWatcher>>,
    devices: DeviceWatcher,
    disk: Option<Arc<DiskCache>>,
    pub metrics: Arc<EngineMetrics>,
}

/// Closes with the thread, and drops the commands in it so that nobody waits for them.
struct Mailbox {
    commands: CommandSender,
    inbox: flume::Receiver<EngineCommand>,
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.commands.lock().take();
        self.inbox.drain().for_each(drop);
    }
}

impl Engine {
    pub fn start(
        model: Model,
        images: Option<ImageEncoder>,
        files: Arc<FileWatcher>,
        disk: Option<Arc<DiskCache>>,
        config: EngineConfig,
    ) -> Result<Self> {
        let shared = files.clone();
        let devices = DeviceWatcher::of(&model);
        let mut engine =
            Self::start_with(move || LoadedModel::new(model, images, shared, config), disk, config)?;
        engine.files = Some(files);
        engine.devices = devices;
        Ok(engine)
    }

    /// `allocate` runs on the engine's thread, so the model's cache is only ever touched by that one thread.
    pub fn start_with<F: Forward + 'static>(
        allocate: impl FnOnce() -> Result<F> + Send + 'static,
        disk: Option<Arc<DiskCache>>,
        config: EngineConfig,
    ) -> Result<Self> {
        let (sender, inbox) = flume::unbounded();
        let engine = Self {
            commands: Arc::new(Mutex::new(Some(sender.clone()))),
            thread: Mutex::new(None),
            limit: Arc::new(ReplyLimit::new(config.max_running.saturating_add(config.max_queue))),
            watchdogs: Default::default(),
            files: None,
            devices: DeviceWatcher::default(),
            disk: disk.clone(),
            metrics: Arc::default(),
        };
        let [step_watchdog, finisher_watchdog] = engine.watchdogs.clone();
        let report = move |reply, prewarm| _ = sender.send(EngineCommand::Finished(reply, prewarm));
        let finisher = Finisher::start(engine.limit.clone(), finisher_watchdog, report)?;
        let mailbox = Mailbox { commands: engine.commands.clone(), inbox };
        let metrics = engine.metrics.clone();
        let (started, start) = flume::bounded(1);
        let thread = spawn("engine", move || match allocate() {
            Ok(model) => {
                _ = started.send(Ok(()));
                let cache = CacheManager::new(Box::new(model), config, disk);
                let scheduler = Scheduler::new(cache, config, metrics);
                Worker::new(scheduler, finisher, step_watchdog).run(&mailbox.inbox);
                drop(mailbox);
            }
            Err(error) => _ = started.send(Err(error)),
        })?;
        *engine.thread.lock() = Some(thread);
        start
            .recv()
            .map_err(|_| Error::load("the KV cache could not be allocated; please report the log"))??;
        Ok(engine)
    }

    /// Queues the replies of one request, all or none. The engine is fair between requests, not between replies.
    pub fn submit_all(&self, jobs: Vec<Job>) -> Result<()> {
        if !self.is_alive() {
            return Err(Error::Stopped);
        }
        self.check_weights()?;
        self.check_devices()?;
        self.limit.acquire(jobs.len())?;
        self.send(EngineCommand::Run(jobs, Instant::now()))
    }

    /// Fails if the model's files are seen to have changed. Each step checks them in full.
    pub fn check_weights(&self) -> Result<()> {
        self.files.as_ref().map_or(Ok(()), |files| files.quick_check().map_err(Error::model_changed))
    }

    pub fn check_devices(&self) -> Result<()> {
        self.devices.check()
    }

    /// Replies that are running or waiting.
    pub fn open_requests(&self) -> usize {
        self.limit.used()
    }

    /// False once the thread has ended, or while a step or the end of a reply is stuck.
    pub fn is_stepping(&self) -> bool {
        self.is_stepping_at(Instant::now())
    }

    pub(in crate::engine) fn is_stepping_at(&self, now: Instant) -> bool {
        self.is_alive() && !self.watchdogs.iter().any(|watchdog| watchdog.is_stuck(now))
    }

    fn is_alive(&self) -> bool {
        self.commands.lock().is_some()
    }

    /// Returns when no reply is open and no pre-warm is left.
    pub fn await_idle(&self) {
        let (idle, wait) = flume::bounded(1);
        _ = self.send(EngineCommand::AwaitIdle(idle));
        _ = wait.recv();
    }

    /// Returns when these roots' pages and snapshots are gone from memory and disk, and each of their replies that has
    /// ended has been recorded. Those that are open go on, and leave nothing.
    pub fn forget(&self, roots: Roots) -> Result<()> {
        let (done, wait) = flume::bounded(1);
        self.send(EngineCommand::Forget(roots, done))?;
        wait.recv().map_err(|_| Error::Stopped)?;
        // The channel closes once the last of those replies lets go of it.
        _ = wait.recv();
        if let Some(disk) = &self.disk {
            disk.flush();
        }
        Ok(())
    }

    /// Ends every open request with an error, and returns when the disk cache is up to date.
    pub fn stop(&self) {
        _ = self.send(EngineCommand::Stop);
        // The lock is held throughout, so that a second caller waits too.
        let mut thread = self.thread.lock();
        if let Some(thread) = thread.take() {
            // A panic has been reported by the thread itself.
            _ = thread.join();
        }
    }

    fn send(&self, command: EngineCommand) -> Result<()> {
        let commands = self.commands.lock();
        let commands = commands.as_ref().ok_or(Error::Stopped)?;
        commands.send(command).map_err(|_| Error::Stopped)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}
