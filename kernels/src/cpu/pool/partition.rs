//! Which of a job's tasks go to which thread.
//!
//! A *team* is the threads on one NUMA node; thread `i` is in team `i % teams`. Each team has an equal share of
//! the tasks, cut into numbered runs. A thread begins with the run that has its own number in the team, and
//! then draws the number of the next from a counter.
//!
//! Invariant: the runs of all teams cover each task once.

use std::ops::Range;

/// How many tasks a thread takes at a time, in OpenMP's words.
#[derive(Clone, Copy)]
pub enum Schedule {
    /// Long runs first, so that a thread streams through memory; short ones last, to finish together.
    Guided,
    /// One task at a time.
    Dynamic,
}

#[derive(Clone, Copy)]
pub struct Partition {
    count: usize,
    schedule: Schedule,
    /// The threads that take part, which are no more than the tasks.
    pub threads: usize,
    pub teams: usize,
}

impl Partition {
    pub fn new(count: usize, schedule: Schedule, threads: usize, teams: usize) -> Self {
        Self { count, schedule, threads: threads.min(count), teams }
    }

    /// The threads in a team, and so the number of its first run that must be drawn.
    pub fn members(&self, team: usize) -> usize {
        self.threads.saturating_sub(team).div_ceil(self.teams)
    }

    pub fn first_run(&self, thread: usize) -> Range<usize> {
        self.run(thread % self.teams, thread / self.teams)
    }

    /// The tasks of a team's run, which are none once the team's share is used up.
    pub fn run(&self, team: usize, number: usize) -> Range<usize> {
        let mut start = self.count * team / self.teams;
        let end = self.count * (team + 1) / self.teams;
        let members = self.members(team).max(1);
        let mut number = number;
        loop {
            // Each round has a run for every member, and takes half of what is left.
            let len = match self.schedule {
                Schedule::Guided => end.saturating_sub(start).div_ceil(2 * members).max(1),
                Schedule::Dynamic => 1,
            };
            if number < members || len == 1 {
                start += number * len;
                return start.min(end)..end.min(start + len);
            }
            number -= members;
            start += members * len;
        }
    }
}
