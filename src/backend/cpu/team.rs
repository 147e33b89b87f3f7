//! How threads share one step of one image.
//!
//! A step can take under 100 µs, which is about what waking a thread costs. So threads do not sleep during a batch, and
//! they draw small tasks, so that a slow core holds nobody up. Who runs a task never changes its result.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, RwLock};

use rayon::ThreadPool;

/// Runs `lead` on `lanes` threads. Any thread without one helps the others until all have ended.
pub(super) fn run_lanes(pool: &ThreadPool, lanes: usize, lead: impl Fn() + Sync) {
    // Each leader holds a share, which a panic gives back too.
    let (leaders, started) = (RwLock::new(()), AtomicUsize::new(0));
    pool.broadcast(|thread| {
        if thread.index() < lanes {
            let _share = leaders.read();
            started.fetch_add(1, Ordering::Release);
            lead();
        }
        while started.load(Ordering::Acquire) < lanes || leaders.try_write().is_err() {
            if rayon::yield_now() != Some(rayon::Yield::Executed) {
                pause();
            }
        }
    });
}

fn pause() {
    (0..32).for_each(|_| std::hint::spin_loop());
    std::thread::yield_now();
}

/// A block's tasks that nobody has drawn yet.
pub(super) struct Tasks<'a> {
    drawn: &'a AtomicUsize,
    count: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        Some(self.drawn.fetch_add(1, Ordering::Relaxed)).filter(|&task| task < self.count)
    }
}

#[derive(Default)]
#[repr(align(64))]
struct OwnLine(AtomicUsize);

/// For work in blocks that cost something to take up, each with `tasks` tasks. `work` must run all that it draws.
///
/// A thread goes through its own share of the blocks, and then joins the others at the far end of theirs.
pub(super) fn for_each_block(blocks: usize, tasks: usize, work: impl Fn(usize, Tasks) + Sync) {
    let drawn: Vec<_> = (0..blocks).map(|_| OwnLine::default()).collect();
    let members = rayon::current_num_threads().min(blocks * tasks);
    let take_part = |member: usize| {
        let (start, end) = (member * blocks / members, ((member + 1) * blocks).div_ceil(members));
        for block in (start..end).chain((0..start).rev()).chain((end..blocks).rev()) {
            if drawn[block].0.load(Ordering::Relaxed) < tasks {
                work(block, Tasks { drawn: &drawn[block].0, count: tasks });
            }
        }
    };
    if members <= 1 {
        return (0..members).for_each(take_part);
    }
    let helpers = RwLock::new(());
    rayon::in_place_scope(|scope| {
        for member in 1..members {
            let (helpers, take_part) = (&helpers, &take_part);
            scope.spawn(move |_| {
                let _share = helpers.read();
                take_part(member);
            });
        }
        take_part(0);
        // The scope would wait by sleeping.
        while helpers.try_write().is_err() {
            pause();
        }
    });
}

pub(super) fn for_each<T: Send>(items: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
    let items: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
    for_each_block(items.len(), 1, |index, tasks| {
        tasks.filter_map(|_| items[index].lock().ok()?.take()).for_each(&work);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_however_many_lanes_and_helpers_there_are() {
        for (threads, lanes, blocks, tasks) in [(1, 1, 3, 2), (2, 1, 1, 9), (5, 2, 3, 7), (4, 4, 11, 1), (3, 1, 0, 4)] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let runs: Vec<_> = (0..blocks * tasks).map(|_| AtomicUsize::new(0)).collect();
            run_lanes(&pool, lanes, || {
                for_each_block(blocks, tasks, |block, drawn| {
                    for task in drawn {
                        runs[block * tasks + task].fetch_add(1, Ordering::Relaxed);
                    }
                });
            });
            assert!(runs.into_iter().all(|runs| runs.into_inner() == lanes));
        }
    }

    #[test]
    fn a_panic_ends_the_batch_and_leaves_nobody_spinning() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        let batch = || run_lanes(&pool, 1, || for_each(0..9, |task| assert_ne!(task, 8)));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(batch)).is_err());
    }
}
