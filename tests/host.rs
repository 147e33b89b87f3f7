//! The engine inside someone else's CUDA program. The tests take turns, because each acts on the whole device.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

mod common;

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use common::{ModelFile, Picture, distance, embed, forgetting, rows_of};
use cudarc::driver::sys::{self, CUcontext, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, LaunchConfig, result};
use reid_engine::{
    BoundingBox, Crop, Device, Engine, EngineOptions, Frame, Gallery, Image, Layout, Model, PinnedBuffer, PixelFormat,
    Plane, Rejection, Service, ServiceOptions,
};

const IDLE: &str = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle()\n{\nret;\n}\n";

/// Each turn has an empty cache, so that the start-up check runs, and tuning leaves the user's cache alone.
fn take_turn() -> (tempfile::TempDir, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let (turn, cache) = (TURN.lock().unwrap_or_else(PoisonError::into_inner), tempfile::tempdir().unwrap());
    // SAFETY: the other tests are waiting for their turns, and no engine is alive.
    unsafe { std::env::set_var("XDG_CACHE_HOME", cache.path()) };
    (cache, turn)
}

/// It has a layer of 64 inputs, which on Hopper needs tensor maps.
fn model() -> Model {
    let mut file = ModelFile::tiny();
    let widen = serde_json::json!({
        "name": "wide", "op": "conv", "input": "image", "weight": "wide", "bias": "wide_bias", "stride": 1, "padding": 0,
    });
    file.graph[0]["input"] = "wide".into();
    file.graph.as_array_mut().unwrap().insert(0, widen);
    file.set("wide", &[64, 3, 1, 1], |i| (i % 7) as f32 / 8.0 - 0.375);
    file.set("wide_bias", &[64], |_| 0.0);
    file.set("weight", &[8, 64, 1, 1], |i| (i % 11) as f32 / 32.0 - 0.125);
    file.load().unwrap()
}

/// Goes through every way into the library that reaches the driver, and calls `between` after each.
fn use_everything(between: &dyn Fn(&str)) {
    let (model, picture) = (model(), Picture::new(0, 20, 40));
    let on_cpu = embed(&mut common::engine(&model, Device::Cpu, 1), &[picture.crop()]).remove(0);
    let options = EngineOptions::default().device(Device::Cuda(0)).max_batch(2);

    let mut engine = Engine::new(&model, &options).unwrap();
    between("making an engine");
    assert_eq!(engine.step_down_reason(), None);
    // A new thread has no context until the library binds one.
    thread::scope(|scope| scope.spawn(|| engine.tune().unwrap()).join().unwrap());
    engine.tune().and_then(|_| engine.time_step(1, 2)).and_then(|_| engine.time_network(1)).unwrap();
    between("tuning and timing");

    let mut pinned = PinnedBuffer::new(0, picture.pixels.len()).unwrap();
    between("allocating pinned memory");
    pinned.copy_from_slice(&picture.pixels);
    let image_of = |plane| Image::from_planes(&[plane], 20, 40, Layout::Packed(PixelFormat::Rgb)).unwrap();
    let rows = embed(&mut engine, &[picture.crop(), Crop::whole(image_of(Plane::pinned(&pinned, 60)))]);
    between("embedding");
    assert!(rows[0] == rows[1] && distance(&rows[0], &on_cpu) < 1e-2);
    // SAFETY: the engine refuses an address that is not the GPU's before it reads it.
    assert!(engine.embed(&[Crop::whole(image_of(unsafe { Plane::on_gpu(4096, 60, 0) }))]).is_err());
    between("a call that fails");

    let mut gallery = Gallery::new(&model);
    gallery.set_device(Device::Cuda(0)).and_then(|()| gallery.add("ann", &rows[0])).unwrap();
    between("opening a gallery");
    assert_eq!(gallery.search_many(&rows[0], 1).unwrap()[0][0].source, "ann");
    between("searching");

    let service = Service::start(&model, &options, &ServiceOptions::default()).unwrap();
    let boxes = [BoundingBox::from_size(0.0, 0.0, 20.0, 40.0)];
    assert_eq!(rows_of(service.embed(&[Frame::new(picture.image(), &boxes)]))[0], rows[0]);
    service.set_policy(forgetting(&model, &rows[0])).unwrap();
    between("swapping the policy");
    let swapped = service.embed(&[Frame::new(picture.image(), &boxes)]).unwrap();
    assert_eq!(swapped.iter().next(), Some(Err(Rejection::Suppressed)));

    drop(service);
    drop(engine);
    between("dropping an engine");
    drop(gallery);
    between("dropping a gallery");
    drop(pinned);
    between("freeing pinned memory");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_host_thread_can_wait_for_the_whole_device_at_any_time() {
    let (_turn, host) = (take_turn(), CudaContext::new(0).unwrap());
    thread::scope(|scope| {
        let guest = scope.spawn(|| use_everything(&|_| ()));
        let mut waits = 0;
        while !guest.is_finished() {
            host.synchronize().unwrap();
            waits += 1;
            thread::yield_now();
        }
        assert!(waits > 2);
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_capture_in_global_mode_survives_on_another_thread_and_on_the_callers() {
    let (_turn, host) = (take_turn(), CudaContext::new(0).unwrap());
    let (kernel, stream) =
        (host.load_module(IDLE.into()).unwrap().load_function("idle").unwrap(), host.new_stream().unwrap());
    // SAFETY: the kernel has no arguments, and touches no memory.
    let launch = || unsafe { stream.launch_builder(&kernel).launch(LaunchConfig::for_num_elems(1)) }.map(drop).unwrap();
    launch();

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    launch();
    thread::scope(|scope| scope.spawn(|| use_everything(&|_| ())).join().unwrap());
    use_everything(&|_| launch());
    let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
    graph.launch().and_then(|()| stream.synchronize()).unwrap();
}

fn exchange_mode(mut mode: CUstreamCaptureMode) -> CUstreamCaptureMode {
    // SAFETY: it only swaps the thread's mode with this one.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().unwrap();
    mode
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_callers_context_and_capture_mode_are_as_it_left_them() {
    const MODE: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    let _turn = take_turn();
    result::init().unwrap();
    use_everything(&|task| assert_eq!(result::ctx::get_current().unwrap(), None, "after {task}"));

    let mut own: CUcontext = null_mut();
    // SAFETY: it makes a context on GPU 0, and makes that current.
    unsafe { sys::cuCtxCreate_v2(&mut own, 0, result::device::get(0).unwrap()) }.result().unwrap();
    exchange_mode(MODE);
    let check = |task: &str| {
        assert_eq!((result::ctx::get_current().unwrap(), exchange_mode(MODE)), (Some(own), MODE), "after {task}");
    };
    use_everything(&check);
    let too_large = EngineOptions::default().device(Device::Cuda(0)).max_batch(1024);
    let mut file = ModelFile::tiny();
    file.metadata.insert("input".into(), file.metadata["input"].replace(":4,", ":1024,").replace(":2,", ":1024,"));
    assert!(Engine::new(&file.load().unwrap(), &too_large).unwrap_err().to_string().contains("on CUDA"));
    check("failing to make an engine");
    assert!(reid_engine::check_kernels(0).unwrap().iter().all(|report| report.is_sound()));
    check("checking the kernels");
    // SAFETY: it was made above, and nothing else has it.
    unsafe { sys::cuCtxDestroy_v2(own) }.result().unwrap();
}
