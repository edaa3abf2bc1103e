use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use super::Pool;

const THREADS: usize = 64;

#[test]
fn sixty_four_threads_run_each_task_once_for_several_callers() {
    let pool = &Pool::new(THREADS).unwrap();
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
    let pool = Pool::new(THREADS).unwrap();
    let barrier = Barrier::new(THREADS);
    for _ in 0..3 {
        let leaders = pool.map(THREADS, |_| barrier.wait().is_leader());
        assert_eq!(leaders.iter().filter(|&&is_leader| is_leader).count(), 1);
    }
}

#[test]
fn a_panic_reaches_the_caller_and_leaves_the_pool_working() {
    let pool = Pool::new(THREADS).unwrap();
    let run = || pool.run(500, |index| assert_ne!(index, 321));
    assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
    assert_eq!(pool.map(4, |index| index * index), [0, 1, 4, 9]);
}
