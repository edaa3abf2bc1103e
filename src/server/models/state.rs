//! Which model is in memory, who uses it, and who waits.
//!
//! Invariants:
//! - A runtime is reached only through a lease, and is unloaded only when there is none.
//! - No request gets a lease at once while another waits. So the leases run out, and the queue's first gets its turn.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Error, Info, LoadProgress, Result, Runtime, Stats};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The first load, during which requests are refused.
    Starting,
    Steady,
    Loading(usize),
    Unloading,
}

pub struct ResidentModel {
    pub index: usize,
    pub name: String,
    pub runtime: Runtime,
}

pub struct Waiter {
    id: u64,
    /// `None` takes any model.
    pub model: Option<usize>,
    pub answer: flume::Sender<Result<ModelLease>>,
}

pub struct State {
    pub phase: Phase,
    pub is_closed: bool,
    pub resident: Option<Arc<ResidentModel>>,
    /// The model that was loaded last.
    pub latest: usize,
    pub leases: usize,
    pub last_work: Instant,
    pub queue: VecDeque<Waiter>,
    next_waiter: u64,
    pub progress: Option<LoadProgress>,
    /// What each model said of itself when it was last loaded.
    pub infos: Vec<Option<Info>>,
    /// The counts of the runtimes that have been unloaded, and the size of the disk cache that the last one left.
    pub unloaded: Stats,
    pub loads: u64,
}

/// The state at one moment.
pub struct ModelsStatus {
    pub latest: usize,
    pub is_loaded: bool,
    pub loading: Option<usize>,
    pub progress: Option<LoadProgress>,
    pub infos: Vec<Option<Info>>,
    /// The counts since the server started, and what it holds now.
    pub stats: Stats,
    pub loads: u64,
}

impl ModelsStatus {
    pub fn latest_info(&self) -> &Info {
        self.infos[self.latest].as_ref().expect("a server opens with a model")
    }
}

pub struct SharedState {
    state: Mutex<State>,
    pub changed: Condvar,
}

impl SharedState {
    pub fn new(models: usize) -> Self {
        let state = State {
            phase: Phase::Starting,
            is_closed: false,
            resident: None,
            latest: 0,
            leases: 0,
            last_work: Instant::now(),
            queue: VecDeque::new(),
            next_waiter: 0,
            progress: None,
            infos: vec![None; models],
            unloaded: Stats::default(),
            loads: 0,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn join_queue(self: &Arc<Self>, model: Option<usize>, most_waiting: usize) -> QueuePlace {
        let (answer, answered) = flume::bounded(1);
        let mut state = self.lock();
        let id = state.next_waiter;
        state.next_waiter += 1;
        let is_resident = state.resident.is_some() && model.is_none_or(|model| model == state.latest);
        // The receiver is here, so no lease is dropped under the lock.
        if state.is_closed {
            _ = answer.send(Err(Error::Stopped));
        } else if is_resident && state.queue.is_empty() {
            _ = answer.send(self.new_lease(&mut state, true).ok_or(Error::Stopped));
        } else if state.queue.len() >= most_waiting {
            _ = answer.send(Err(Error::Busy));
        } else {
            state.queue.push_back(Waiter { id, model, answer });
            self.changed.notify_all();
        }
        QueuePlace { shared: self.clone(), id, answered }
    }

    /// The lease must be dropped after the lock.
    pub fn new_lease(self: &Arc<Self>, state: &mut State, is_work: bool) -> Option<ModelLease> {
        let model = state.resident.clone()?;
        state.leases += 1;
        Some(ModelLease { model, _count: Arc::new(LeaseCount { shared: self.clone(), is_work }) })
    }

    pub fn peek(self: &Arc<Self>) -> Option<ModelLease> {
        self.new_lease(&mut self.lock(), false)
    }

    pub fn status(&self) -> ModelsStatus {
        let state = self.lock();
        let mut stats = state.unloaded;
        if let Some(resident) = &state.resident {
            stats = resident.runtime.stats();
            add_counts(&mut stats, &state.unloaded);
        }
        stats.waiting += state.queue.len() as u64;
        ModelsStatus {
            latest: state.latest,
            is_loaded: state.resident.is_some(),
            loading: if let Phase::Loading(model) = state.phase { Some(model) } else { None },
            progress: state.progress,
            infos: state.infos.clone(),
            stats,
            loads: state.loads,
        }
    }

    /// Waits for a model that is being unloaded, as it saves its cache, but not for one that is being loaded.
    pub fn close(self: &Arc<Self>) {
        let mut state = self.lock();
        state.is_closed = true;
        state.queue.clear();
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.phase == Phase::Unloading);
        drop(state);
        if let Some(model) = self.peek() {
            model.shut_down();
        }
    }
}

/// Adds what only grows, and leaves what a runtime holds at the moment.
pub fn add_counts(sum: &mut Stats, more: &Stats) {
    sum.prefill_tokens += more.prefill_tokens;
    sum.prewarm_tokens += more.prewarm_tokens;
    sum.cached_tokens += more.cached_tokens;
    sum.disk_tokens += more.disk_tokens;
    sum.generated_tokens += more.generated_tokens;
    sum.draft_tokens += more.draft_tokens;
    sum.accepted_draft_tokens += more.accepted_draft_tokens;
    sum.decoded_images += more.decoded_images;
    sum.encoded_images += more.encoded_images;
    sum.finished += more.finished;
    sum.cancelled += more.cancelled;
    sum.failed += more.failed;
    sum.preemptions += more.preemptions;
}

/// Dropping a place leaves the queue, so a client that hangs up causes no switch.
pub struct QueuePlace {
    shared: Arc<SharedState>,
    id: u64,
    answered: flume::Receiver<Result<ModelLease>>,
}

impl QueuePlace {
    pub async fn wait(self) -> Result<ModelLease> {
        self.answered.recv_async().await.unwrap_or(Err(Error::Stopped))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        if let Some(position) = state.queue.iter().position(|waiter| waiter.id == self.id) {
            state.queue.remove(position);
            self.shared.changed.notify_all();
        }
    }
}

/// Keeps a model in memory until its last clone is dropped.
#[derive(Clone)]
pub struct ModelLease {
    /// This field is dropped first, so that once the count is zero the switcher alone has the runtime.
    model: Arc<ResidentModel>,
    _count: Arc<LeaseCount>,
}

impl ModelLease {
    /// What the API calls the model.
    pub fn name(&self) -> &str {
        &self.model.name
    }
}

impl Deref for ModelLease {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.model.runtime
    }
}

struct LeaseCount {
    shared: Arc<SharedState>,
    is_work: bool,
}

impl Drop for LeaseCount {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.leases -= 1;
        if self.is_work {
            state.last_work = Instant::now();
        }
        self.shared.changed.notify_all();
    }
}
