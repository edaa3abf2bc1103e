//! Lends a job on the caller's stack to the worker threads.
//!
//! Each worker spins on a mailbox of its own, which is empty, holds a job, or says that the worker is busy.
//!
//! Invariant: a worker touches a job only after it has swapped that job for the busy mark, and until it empties
//! its mailbox. [`Workers::run`] does not return until every mailbox is empty. The caller works too, and takes
//! the job back from a worker that has not started, so a descheduled worker delays nothing that it has not begun.
//!
//! `loom_tests.rs` compiles this file against loom, which explores its interleavings.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::PoisonError;

use crossbeam_utils::CachePadded;

use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use super::sync::{Arc, Mutex, spin_until, thread};
use crate::cpu::pool::partition::{Partition, Schedule};
use crate::cpu::topology::Team;

const EMPTY: *mut ParallelFor = ptr::null_mut();
const BUSY: *mut ParallelFor = ptr::dangling_mut();

struct ParallelFor<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    partition: Partition,
    panicked: AtomicBool,
}

impl ParallelFor<'_> {
    fn run(&self, tasks: Range<usize>) {
        if catch_unwind(AssertUnwindSafe(|| tasks.for_each(self.task))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    /// A thread helps the other teams only when its own has nothing left.
    fn work(&self, thread: usize, shared: &WorkerState) {
        self.run(self.partition.first_run(thread));
        for team in (thread..thread + self.partition.teams).map(|team| team % self.partition.teams) {
            loop {
                let tasks = self.partition.run(team, shared.next_runs[team].fetch_add(1, Relaxed));
                if tasks.is_empty() {
                    break;
                }
                self.run(tasks);
            }
        }
    }
}

struct WorkerState {
    /// The mailboxes of thread 1 and those after it. The caller is thread 0.
    mailboxes: Vec<CachePadded<AtomicPtr<ParallelFor<'static>>>>,
    /// For each team, the number of the next run to be drawn.
    next_runs: Vec<CachePadded<AtomicUsize>>,
    closed: AtomicBool,
}

pub struct Workers {
    shared: Arc<WorkerState>,
    threads: Vec<thread::Thread>,
    /// Lets one caller at a time post a job.
    caller_lock: Mutex<()>,
}

impl Workers {
    /// `threads` counts the caller.
    pub fn new(threads: usize, teams: &[Team]) -> std::io::Result<Self> {
        let shared = WorkerState {
            mailboxes: (1..threads).map(|_| CachePadded::new(AtomicPtr::new(EMPTY))).collect(),
            next_runs: teams.iter().map(|_| CachePadded::default()).collect(),
            closed: AtomicBool::new(false),
        };
        let mut workers = Self { shared: Arc::new(shared), threads: Vec::new(), caller_lock: Mutex::new(()) };
        for index in 1..threads {
            let shared = workers.shared.clone();
            let team = teams[index % teams.len()].clone();
            let worker = thread::Builder::new().name(format!("kernel-{index}")).spawn(move || {
                team.pin_this_thread();
                serve(index, &shared);
            })?;
            workers.threads.push(worker.thread().clone());
        }
        Ok(workers)
    }

    pub fn threads(&self) -> usize {
        self.threads.len() + 1
    }

    /// Calls `task` once for each index below `count`.
    pub fn run(&self, count: usize, schedule: Schedule, task: &(dyn Fn(usize) + Sync)) {
        if count <= 1 || self.threads.is_empty() {
            return (0..count).for_each(task);
        }
        let shared = &*self.shared;
        let partition = Partition::new(count, schedule, self.threads(), shared.next_runs.len());
        let job = ParallelFor { task, partition, panicked: AtomicBool::new(false) };
        let address = ptr::from_ref(&job).cast_mut().cast();
        let mailboxes = &shared.mailboxes[..partition.threads - 1];

        let _guard = self.caller_lock.lock().unwrap_or_else(PoisonError::into_inner);
        for (team, next_run) in shared.next_runs.iter().enumerate() {
            next_run.store(partition.members(team), Relaxed);
        }
        // All stores come first, so that their cache misses overlap. Unparking a spinning thread costs no miss.
        for mailbox in mailboxes {
            mailbox.store(address, Release);
        }
        for thread in &self.threads[..mailboxes.len()] {
            thread.unpark();
        }
        job.work(0, shared);
        for (thread, mailbox) in (1..).zip(mailboxes) {
            let is_unread = mailbox.load(Relaxed) == address;
            if is_unread && mailbox.compare_exchange(address, EMPTY, Relaxed, Relaxed).is_ok() {
                job.run(partition.first_run(thread));
            }
        }
        for mailbox in mailboxes {
            while !spin_until(|| mailbox.load(Acquire) == EMPTY) {
                thread::yield_now();
            }
        }
        assert!(!job.panicked.load(Relaxed), "a kernel task panicked");
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for thread in &self.threads {
            thread.unpark();
        }
    }
}

fn serve(thread: usize, shared: &WorkerState) {
    let mailbox = &shared.mailboxes[thread - 1];
    while !shared.closed.load(Acquire) {
        if !spin_until(|| mailbox.load(Relaxed) != EMPTY) {
            thread::park();
            continue;
        }
        if let Ok(job) = mailbox.fetch_update(Acquire, Relaxed, |job| (job != EMPTY).then_some(BUSY)) {
            // SAFETY: only this worker marks its mailbox busy, so what it took out is a job. `run` keeps that
            // job alive until the mailbox is empty.
            unsafe { &*job }.work(thread, shared);
            mailbox.store(EMPTY, Release);
        }
    }
}
