use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Pool;
use super::partition::{Partition, Schedule};
use crate::cpu::topology::Team;

const THREADS: usize = 64;

fn pool(teams: usize) -> Pool {
    Pool::new(THREADS, &vec![Team::default(); teams]).unwrap()
}

#[test]
fn sixty_four_threads_run_each_task_once_for_several_callers() {
    let pool = &pool(3);
    std::thread::scope(|scope| {
        for seed in 0..3 {
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(seed);
                for _ in 0..30 {
                    let mut items = vec![0; rng.usize(0..3000)];
                    let len = rng.usize(1..20);
                    pool.chunks(&mut items, len, |index, chunk| {
                        for (offset, item) in chunk.iter_mut().enumerate() {
                            *item += index * len + offset + 1;
                        }
                    });
                    assert!(items.iter().copied().eq(1..=items.len()));
                    assert_eq!(pool.map(items.len(), |index| index + 1), items);
                }
            });
        }
    });
}

/// No task ends until all have begun, so each must be on a thread of its own.
#[test]
fn every_worker_takes_part() {
    let pool = pool(1);
    let barrier = Barrier::new(THREADS);
    for _ in 0..3 {
        let leaders = pool.map(THREADS, |_| barrier.wait().is_leader());
        assert_eq!(leaders.iter().filter(|&&is_leader| is_leader).count(), 1);
    }
}

#[test]
fn a_panic_reaches_the_caller_and_leaves_the_pool_working() {
    let pool = pool(1);
    let run = || pool.run(500, |index| assert_ne!(index, 321));
    assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
    assert_eq!(pool.map(4, |index| index * index), [0, 1, 4, 9]);
}

#[test]
fn a_partition_covers_each_task_once() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let count = rng.usize(1..400);
        let schedule = if rng.bool() { Schedule::Guided } else { Schedule::Dynamic };
        let partition = Partition::new(count, schedule, rng.usize(1..100), rng.usize(1..9));
        let mut tasks: Vec<usize> =
            (0..partition.threads).flat_map(|thread| partition.first_run(thread)).collect();
        for team in 0..partition.teams {
            let runs = (partition.members(team)..).map(|number| partition.run(team, number));
            tasks.extend(runs.take_while(|run| !run.is_empty()).flatten());
        }
        tasks.sort_unstable();
        assert!(tasks.into_iter().eq(0..count));
    }
}

#[test]
fn a_grid_visits_each_cell_once_with_any_number_of_teams() {
    for teams in 1..6 {
        let pool = pool(teams);
        for (rows, columns) in [(1, 1), (7, 2), (3, 48), (20, 7)] {
            let visits: Vec<AtomicUsize> = (0..rows * columns).map(|_| AtomicUsize::new(0)).collect();
            pool.grid(rows, columns, |row, column| {
                visits[row * columns + column].fetch_add(1, Ordering::Relaxed);
            });
            assert!(visits.into_iter().all(|count| count.into_inner() == 1));
        }
    }
}
