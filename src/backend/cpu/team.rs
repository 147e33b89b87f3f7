//! How threads share one step of one image.
//!
//! A step can take a few microseconds, which is less than waking a thread costs. So threads do not sleep during a batch,
//! and they draw small tasks, so that a slow core holds nobody up. While there is an image for every thread, nothing is
//! shared, and maps stay in one core's cache. Who runs a task never changes its result.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use rayon::ThreadPool;

use super::subnormals;

/// Takes a member's rank. The leader's is 0.
type Work<'a> = dyn Fn(usize) + Sync + 'a;

/// The round of a team whose leader has finished.
const DISBANDED: usize = usize::MAX;

/// A thread that leads images through the network, and those that help it.
#[derive(Default)]
#[repr(align(64))]
struct Team {
    /// A helper holds a share while it works.
    work: RwLock<Option<&'static Work<'static>>>,
    /// Changes when there is new work.
    round: AtomicUsize,
    /// How many members that work can use.
    wanted: AtomicUsize,
    /// Includes those that are still waking, which join the step that is under way when they come.
    helpers: AtomicUsize,
}

thread_local! {
    /// The team that this thread leads, except during a task.
    static LED: Cell<Option<Arc<Team>>> = const { Cell::new(None) };
}

/// Runs when it is dropped, so after a panic too.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Team {
    fn lead(self: &Arc<Self>, lead: impl Fn()) {
        let _disband = Finally(|| {
            LED.set(None);
            self.round.store(DISBANDED, Ordering::Release);
        });
        LED.set(Some(self.clone()));
        lead();
    }

    /// Returns the new helper's rank.
    fn enlist(&self) -> usize {
        1 + self.helpers.fetch_add(1, Ordering::Relaxed)
    }

    /// Returns when the leader has finished.
    fn help(&self, rank: usize) {
        let mut round = 0;
        while round != DISBANDED {
            round = spin_for(|| Some(self.round.load(Ordering::Acquire)).filter(|&latest| latest != round));
            if rank < self.wanted.load(Ordering::Relaxed)
                && let Ok(share) = self.work.try_read()
                && let Some(work) = *share
            {
                work(rank);
            }
        }
    }

    /// Runs `work` as the leader, and offers it to the helpers meanwhile. Each may run it any number of times.
    fn share(&self, members: usize, work: &Work) {
        let _withdraw = Finally(|| *spin_for(|| self.work.try_write().ok()) = None);
        // SAFETY: helpers use it only while they hold the lock, and `_withdraw` takes it back before the borrow ends.
        let offered = unsafe { std::mem::transmute::<&Work, &'static Work<'static>>(work) };
        *spin_for(|| self.work.try_write().ok()) = Some(offered);
        self.wanted.store(members, Ordering::Relaxed);
        self.round.fetch_add(1, Ordering::Release);
        work(0);
    }
}

/// Runs `lead` on `lanes` threads. Any thread without one helps the smallest team until all have ended.
///
/// The caller takes the place of one of the pool's threads, so the work neither starts nor ends by waking one.
pub(super) fn run_lanes(pool: &ThreadPool, lanes: usize, lead: impl Fn() + Sync) {
    let teams: Vec<Arc<Team>> = (0..lanes).map(|_| Arc::default()).collect();
    let (threads, finished) = (pool.current_num_threads(), AtomicUsize::new(0));
    let first_places: Vec<_> = teams.iter().cycle().take(threads - lanes).map(|team| (team, team.enlist())).collect();
    let take_part = &|thread: usize| {
        let _count = Finally(|| _ = finished.fetch_add(1, Ordering::Relaxed));
        if let Some(team) = teams.get(thread) {
            team.lead(&lead);
        } else if let Some((team, rank)) = first_places.get(thread - lanes) {
            team.help(*rank);
        }
        // Threads that choose at the same moment start from different teams.
        let in_turn = || teams.iter().cycle().skip(thread).take(lanes);
        let at_work = || in_turn().filter(|team| team.round.load(Ordering::Acquire) != DISBANDED);
        while let Some(team) = at_work().min_by_key(|team| team.helpers.load(Ordering::Relaxed)) {
            team.help(team.enlist());
        }
    };
    let take_part_flushed = |thread| subnormals::flushed(|| take_part(thread));
    pool.in_place_scope(|scope| {
        (1..threads).for_each(|thread| scope.spawn(move |_| take_part_flushed(thread)));
        take_part_flushed(0);
        spin_for(|| (finished.load(Ordering::Relaxed) == threads).then_some(()));
    });
}

/// Runs `work` once every thread of the pool is there to help.
#[cfg(test)]
pub(crate) fn with_whole_team(pool: &ThreadPool, work: impl FnMut() + Send) {
    let work = Mutex::new(work);
    run_lanes(pool, 1, || {
        let all_awake = std::sync::Barrier::new(pool.current_num_threads());
        for_each(0..pool.current_num_threads(), |_| _ = all_awake.wait());
        work.lock().unwrap()();
    });
}

fn spin_for<T>(poll: impl Fn() -> Option<T>) -> T {
    loop {
        for _ in 0..128 {
            if let Some(found) = poll() {
                return found;
            }
            std::hint::spin_loop();
        }
        // The awaited thread may need this core.
        std::thread::yield_now();
    }
}

/// How many threads would share a step now.
pub(super) fn size() -> usize {
    let team = LED.take();
    let helpers = team.as_ref().map_or(0, |team| team.helpers.load(Ordering::Relaxed));
    LED.set(team);
    1 + helpers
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
    let members = size().min(blocks * tasks);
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
    let team = LED.take();
    team.as_ref().expect("only a leader has helpers").share(members, &|member| {
        // A helper that is late for one round may meet the next, which can have fewer members.
        if member < members {
            take_part(member);
        }
    });
    LED.set(team);
}

pub(super) fn for_each<T: Send>(items: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
    if size() == 1 {
        return items.for_each(work);
    }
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
    fn the_first_step_is_shared_with_a_helper_that_wakes_late() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        let gate = Arc::new(std::sync::Barrier::new(3));
        let held = gate.clone();
        pool.spawn_broadcast(move |_| _ = [held.wait(), held.wait()]);
        gate.wait();
        let members = AtomicUsize::new(0);
        run_lanes(&pool, 1, || {
            let (planned, all_at_work) = (size(), std::sync::Barrier::new(size()));
            for_each(0..planned, |task| {
                if task == 0 {
                    gate.wait();
                }
                all_at_work.wait();
                members.fetch_add(1, Ordering::Relaxed);
            });
        });
        assert_eq!(members.into_inner(), 2);
    }

    #[test]
    fn every_helper_takes_part_and_the_step_waits_for_it() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
        with_whole_team(&pool, || {
            for members in [4, 2, 3].repeat(10) {
                let (all_at_work, mut done) = (std::sync::Barrier::new(members), vec![false; members]);
                for_each(done.iter_mut(), |done| {
                    all_at_work.wait();
                    std::thread::yield_now();
                    *done = true;
                });
                assert!(done.iter().all(|&done| done));
            }
        });
    }

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn every_member_flushes_subnormals_and_the_caller_keeps_its_mode() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        let (all_at_work, mut observed) = (std::sync::Barrier::new(3), [[false; 2]; 3]);
        with_whole_team(&pool, || {
            for_each(observed.iter_mut(), |observed| {
                all_at_work.wait();
                *observed = subnormals::observed();
            });
        });
        assert_eq!((observed, subnormals::observed()), ([[true; 2]; 3], [false; 2]));
    }

    #[test]
    fn a_panic_in_any_member_ends_the_batch_and_leaves_nobody_spinning() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        for failing in 0..3 {
            let all_at_work = std::sync::Barrier::new(3);
            let task = |task| {
                all_at_work.wait();
                assert_ne!(task, failing);
            };
            let batch = || with_whole_team(&pool, || for_each(0..3, task));
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(batch)).is_err());
        }
    }
}
