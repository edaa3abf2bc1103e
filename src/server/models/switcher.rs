//! The thread that loads and unloads models.
//!
//! The queue's first request decides which model comes next. Every request that waits for that model then goes with
//! it, so that a switch serves as many as it can.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use super::state::{Phase, ResidentModel, SharedState, State, Waiter, add_counts};
use crate::{CacheLock, Error, LoadObserver, Options, Result, Runtime};

/// Chat templates recurse.
const STACK_BYTES: usize = 16 << 20;
/// A switch waits this long for pre-warms. What they leave undone, their conversation's next request computes.
const PREWARM_GRACE: Duration = Duration::from_secs(5);
const ENGINE_POLL: Duration = Duration::from_millis(5);

pub struct Switcher {
    pub catalog: Catalog,
    pub options: Options,
    pub idle_unload: Option<Duration>,
    pub shared: Arc<SharedState>,
}

enum Task {
    Admit,
    Load(usize),
    Unload(Arc<ResidentModel>),
}

impl Switcher {
    pub fn load_first(&self) -> Result<()> {
        let last = self.catalog.len() - 1;
        for index in 0..last {
            match self.load(index) {
                Ok(()) => return Ok(()),
                Err(error) => tracing::error!("{} cannot be loaded: {error}", self.catalog[index].name),
            }
        }
        self.load(last)
    }

    pub fn spawn(self) -> Result<()> {
        let mut state = self.shared.lock();
        state.phase = Phase::Steady;
        state.last_work = Instant::now();
        drop(state);
        let thread = std::thread::Builder::new().name("switcher".into()).stack_size(STACK_BYTES);
        thread.spawn(move || self.run()).map(drop).map_err(|error| Error::Load(error.to_string()))
    }

    fn run(self) {
        // The response store goes on using the cache folder while no runtime holds it.
        let mut _folder_lock = None;
        while let Some(task) = self.next_task() {
            match task {
                Task::Admit => self.admit(),
                Task::Load(index) => {
                    _folder_lock = None;
                    tracing::info!("loading {} for a request", self.catalog[index].name);
                    if let Err(error) = self.load(index) {
                        _folder_lock = self.lock_folder();
                        self.refuse(index, &error);
                    }
                }
                Task::Unload(model) => {
                    self.unload(model);
                    _folder_lock = self.lock_folder();
                }
            }
        }
    }

    /// Waits until there is something to do. Gives `None` once the server has closed.
    fn next_task(&self) -> Option<Task> {
        let mut state = self.shared.lock();
        state.phase = Phase::Steady;
        self.shared.changed.notify_all();
        while !state.is_closed {
            let wanted = state.queue.front().map(|first| first.model.unwrap_or(state.latest));
            match (&state.resident, wanted) {
                (None, Some(index)) => {
                    state.phase = Phase::Loading(index);
                    return Some(Task::Load(index));
                }
                (Some(resident), Some(index)) if resident.index == index => return Some(Task::Admit),
                _ => {}
            }
            match self.time_to_unload(&state) {
                None => self.shared.changed.wait(&mut state),
                Some(Duration::ZERO) => {
                    let model = state.resident.take()?;
                    // In one step with its leaving, so that no count is ever seen to fall.
                    add_counts(&mut state.unloaded, &model.runtime.stats());
                    state.phase = Phase::Unloading;
                    return Some(Task::Unload(model));
                }
                Some(time) => _ = self.shared.changed.wait_for(&mut state, time),
            }
        }
        None
    }

    /// The least time until the resident model may go, or `None` if only a change of state can bring that about.
    fn time_to_unload(&self, state: &State) -> Option<Duration> {
        let resident = state.resident.as_ref().filter(|_| state.leases == 0)?;
        let is_switching = !state.queue.is_empty();
        let idle_time = state.last_work.elapsed();
        if !is_switching && idle_time < self.idle_unload? {
            return Some(self.idle_unload? - idle_time);
        }
        let stats = resident.runtime.stats();
        let awaits_prewarms = stats.pending_prewarms > 0 && (!is_switching || idle_time < PREWARM_GRACE);
        let is_busy = stats.running + stats.waiting > 0 || awaits_prewarms;
        Some(if is_busy { ENGINE_POLL } else { Duration::ZERO })
    }

    fn admit(&self) {
        let mut state = self.shared.lock();
        let latest = state.latest;
        let admitted = take_waiters(&mut state, |model| model.is_none_or(|model| model == latest));
        let lease = self.shared.new_lease(&mut state, true);
        drop(state);
        for waiter in admitted {
            _ = waiter.answer.send(lease.clone().ok_or(Error::Stopped));
        }
    }

    /// A request that named no model fails only with the one that it would have had.
    fn refuse(&self, index: usize, cause: &Error) {
        let error = Error::Load(format!("{} cannot be loaded: {cause}", self.catalog[index].name));
        tracing::error!("{error}");
        let mut state = self.shared.lock();
        let latest = state.latest;
        for waiter in take_waiters(&mut state, |model| model.unwrap_or(latest) == index) {
            _ = waiter.answer.send(Err(error.clone()));
        }
    }

    fn load(&self, index: usize) -> Result<()> {
        let listed = &self.catalog[index];
        let mut options = self.options.clone();
        let shown = options.load_observer;
        let shared = self.shared.clone();
        options.load_observer = LoadObserver::new(move |progress| {
            shared.lock().progress = Some(progress);
            shown.report(progress);
        });
        let loaded = catch_unwind(AssertUnwindSafe(|| Runtime::load(&listed.source, &options)));
        let mut state = self.shared.lock();
        state.progress = None;
        let runtime =
            loaded.map_err(|_| Error::Load("loading broke off; please report the log".into()))??;
        state.infos[index] = Some(runtime.info().clone());
        state.resident = Some(Arc::new(ResidentModel { index, name: listed.name.clone(), runtime }));
        state.latest = index;
        state.last_work = Instant::now();
        state.loads += 1;
        Ok(())
    }

    fn unload(&self, model: Arc<ResidentModel>) {
        let ResidentModel { name, runtime, .. } = Arc::into_inner(model).expect("the model has no lease");
        let disk_bytes = runtime.unload().disk_bytes;
        self.shared.lock().unloaded.disk_bytes = disk_bytes;
        tracing::info!("unloaded {name}");
    }

    fn lock_folder(&self) -> Option<CacheLock> {
        CacheLock::take(self.options.cache_dir.as_ref()?).ok()
    }
}

fn take_waiters(state: &mut State, is_taken: impl Fn(Option<usize>) -> bool) -> Vec<Waiter> {
    let (taken, left): (Vec<_>, Vec<_>) = state.queue.drain(..).partition(|waiter| is_taken(waiter.model));
    state.queue = left.into();
    taken
}
