//! Lends a job on the caller's stack to the worker threads.
//!
//! Invariant: a worker touches the job only while it is counted in the gate, and only if the gate was open
//! when it came in. [`Workers::run`] does not return until it has shut the gate and the count is zero. The
//! caller works too and never waits for a worker that has not started, so a descheduled worker delays
//! nothing that it has not begun.
//!
//! `model.rs` compiles this file against loom, which explores its interleavings.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;

use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use super::sync::{Arc, Mutex, spin_until, thread};

/// The gate's lowest bit says whether it is open, and the others count the workers inside.
const OPEN: usize = 1;
const WORKER: usize = 2;

/// How many tasks a thread takes at a time.
#[derive(Clone, Copy)]
pub enum Claim {
    /// Long runs first, so that a thread streams through memory; short ones last, to finish together.
    Runs,
    Singly,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    /// A thread takes one in this many of the tasks that are left.
    divisor: usize,
    next: AtomicUsize,
    panicked: AtomicBool,
}

impl Job<'_> {
    fn work(&self) {
        let end = |start: usize| start + (self.count - start).div_ceil(self.divisor);
        let claim = |start| (start < self.count).then(|| end(start));
        while let Ok(start) = self.next.fetch_update(Relaxed, Relaxed, claim) {
            if catch_unwind(AssertUnwindSafe(|| (start..end(start)).for_each(self.task))).is_err() {
                self.panicked.store(true, Relaxed);
            }
        }
    }
}

#[derive(Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    gate: AtomicUsize,
    /// Rises with each job, and at the end.
    generation: AtomicUsize,
    closed: AtomicBool,
}

pub struct Workers {
    shared: Arc<Shared>,
    threads: Vec<thread::Thread>,
    /// One job at a time.
    turn: Mutex<()>,
}

impl Workers {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut workers = Self { shared: Arc::default(), threads: Vec::new(), turn: Mutex::new(()) };
        for index in 1..threads {
            let shared = workers.shared.clone();
            let builder = thread::Builder::new().name(format!("kernel-{index}"));
            workers.threads.push(builder.spawn(move || serve(&shared))?.thread().clone());
        }
        Ok(workers)
    }

    pub fn threads(&self) -> usize {
        self.threads.len() + 1
    }

    /// Calls `task` once for each index below `count`.
    pub fn run(&self, count: usize, claim: Claim, task: impl Fn(usize) + Sync) {
        if count <= 1 || self.threads.is_empty() {
            return (0..count).for_each(task);
        }
        let divisor = match claim {
            Claim::Runs => 2 * self.threads(),
            Claim::Singly => count,
        };
        let next = AtomicUsize::new(0);
        let job = Job { task: &task, count, divisor, next, panicked: AtomicBool::new(false) };

        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        self.shared.gate.fetch_add(OPEN, Release);
        self.wake();
        job.work();
        self.shared.gate.fetch_sub(OPEN, Relaxed);
        while !spin_until(|| self.shared.gate.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!job.panicked.load(Relaxed), "a kernel task panicked");
    }

    fn wake(&self) {
        self.shared.generation.fetch_add(1, Release);
        for thread in &self.threads {
            thread.unpark();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.closed.store(true, Relaxed);
        self.wake();
    }
}

fn serve(shared: &Shared) {
    let mut seen = 0;
    while !shared.closed.load(Relaxed) {
        if !spin_until(|| shared.generation.load(Relaxed) != seen) {
            thread::park();
            continue;
        }
        seen = shared.generation.load(Acquire);
        if shared.gate.fetch_add(WORKER, Acquire) & OPEN != 0 {
            // SAFETY: the pointer was stored before the gate opened, and `run` keeps the job alive until
            // this worker has left the gate.
            unsafe { &*shared.job.load(Relaxed) }.work();
        }
        shared.gate.fetch_sub(WORKER, Release);
    }
}
