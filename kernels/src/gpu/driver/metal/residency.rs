//! Keeps the buffers wired between requests.
//!
//! macOS unwires a residency set about a second after its last use, and wiring a model again takes some half a second.
//! So a thread repeats the request for a while after each step. Then it lets go, so that an idle server does not hold
//! a laptop's memory.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::api::ResidencySet;

const HEARTBEAT: Duration = Duration::from_millis(500);
/// Longer than most of an agent's tool calls.
const KEPT_FOR: Duration = Duration::from_secs(600);
pub const BEATS: u32 = (KEPT_FOR.as_millis() / HEARTBEAT.as_millis()) as u32;

pub struct Residency<S> {
    state: Arc<Mutex<ResidencyState<S>>>,
    /// The thread ends when this is dropped.
    _stop: mpsc::Sender<()>,
}

pub struct ResidencyState<S> {
    set: S,
    has_additions: bool,
    /// The requests that are still to come. At zero, the set is not kept wired.
    beats_left: u32,
}

impl<S: ResidencySet> Residency<S> {
    pub fn start(set: S) -> std::io::Result<Self> {
        let state = Arc::new(Mutex::new(ResidencyState::new(set)));
        let (stop, stopped) = mpsc::channel();
        let beating = state.clone();
        thread::Builder::new().name("residency".into()).spawn(move || {
            while stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                lock(&beating).beat();
            }
            lock(&beating).set.end();
        })?;
        Ok(Self { state, _stop: stop })
    }

    pub fn state(&self) -> MutexGuard<'_, ResidencyState<S>> {
        lock(&self.state)
    }
}

fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<S: ResidencySet> ResidencyState<S> {
    pub fn new(set: S) -> Self {
        Self { set, has_additions: false, beats_left: 0 }
    }

    /// The next heartbeat wires the buffer, so that a model's first request does not wait for that.
    pub fn add(&mut self, buffer: &S::Buffer) {
        self.set.add(buffer);
        self.has_additions = true;
        self.beats_left = BEATS;
    }

    /// The set holds on to a buffer until it is committed.
    pub fn remove(&mut self, buffer: &S::Buffer) {
        self.set.remove(buffer);
        self.set.commit();
    }

    pub fn before_work(&mut self) {
        if self.has_additions || self.beats_left == 0 {
            self.request();
        }
        self.beats_left = BEATS;
    }

    pub fn beat(&mut self) {
        match self.beats_left {
            0 => return,
            1 => self.set.end(),
            _ => self.request(),
        }
        self.beats_left -= 1;
    }

    fn request(&mut self) {
        if std::mem::take(&mut self.has_additions) {
            self.set.commit();
        }
        self.set.request();
    }
}
