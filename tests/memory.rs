//! Memory stays flat over a long stream. The tests take turns, because they read the whole process's counters.
#![cfg(target_os = "linux")]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use common::{ModelFile, Picture, crops, embed};
use reid_engine::Device;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static TURN: Mutex<()> = Mutex::new(());

struct Counting;

// SAFETY: every call goes straight to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

on_both_devices!(ten_thousand_calls_of_random_sizes_keep_nothing, a_hundred_loads_keep_nothing);

/// Host bytes, and device bytes once every pending free has happened.
fn in_use(device: Device) -> (usize, usize) {
    let on_device = (device != Device::Cpu).then(|| {
        let context = cudarc::driver::CudaContext::new(0).unwrap();
        let (free, total) = context.synchronize().and_then(|()| context.mem_get_info()).unwrap();
        total - free
    });
    (LIVE_BYTES.load(Relaxed), on_device.unwrap_or(0))
}

/// The CPU back end maps pages for its buffers, which the allocator does not see.
fn resident_kilobytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

/// `work` runs once to warm up, then `times` more.
fn assert_flat(device: Device, times: usize, host_slack: usize, mut work: impl FnMut()) {
    work();
    let (before, resident) = (in_use(device), resident_kilobytes());
    (0..times).for_each(|_| work());
    let after = in_use(device);
    assert!(after.0 <= before.0 + host_slack && after.1 <= before.1, "{before:?} grew to {after:?}");
    assert!(device != Device::Cpu || resident_kilobytes() <= resident + 4_000);
}

/// One thread, so that no other is still starting or ending when memory is counted.
fn tiny_engine(device: Device) -> reid_engine::Engine {
    let options = reid_engine::EngineOptions::default().device(device).max_batch(2).threads(1);
    reid_engine::Engine::new(&ModelFile::tiny().load().unwrap(), &options).unwrap()
}

fn ten_thousand_calls_of_random_sizes_keep_nothing(device: Device) {
    let _turn = TURN.lock();
    let (mut engine, mut random) = (tiny_engine(device), fastrand::Rng::with_seed(0));
    assert_flat(device, 10_000, 40_000, || {
        let pictures: Vec<_> =
            (0..random.usize(..4)).map(|seed| Picture::new(seed, random.usize(1..9), random.usize(1..9))).collect();
        assert_eq!(embed(&mut engine, &crops(&pictures)).len(), pictures.len());
    });
}

fn a_hundred_loads_keep_nothing(device: Device) {
    let _turn = TURN.lock();
    // A dropped engine's thread ends in its own time, and holds its scratch until then.
    assert_flat(device, 100, 400_000, || drop(embed(&mut tiny_engine(device), &[Picture::new(0, 5, 5).crop()])));
}
