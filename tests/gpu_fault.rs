//! A fault on the GPU ends CUDA for its whole process, so this test has a process of its own.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

mod common;

use common::{Picture, embed, narrow, rows_of};
use cudarc::driver::{CudaContext, LaunchConfig};
use cudarc::nvrtc::Ptx;
use reid_engine::internal::synthetic;
use reid_engine::{BoundingBox, Device, Engine, EngineOptions, Error, Frame, Gallery, Policy, Service, ServiceOptions};

const TRAP: &str = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry fail()\n{\ntrap;\n}\n";

/// As a host application's own kernel might.
fn cause_a_fault() {
    let context = CudaContext::new(0).unwrap();
    let (kernel, stream) =
        (context.load_module(Ptx::from_src(TRAP)).unwrap().load_function("fail").unwrap(), context.default_stream());
    // SAFETY: the kernel has no arguments, and touches no memory.
    let launched = unsafe { stream.launch_builder(&kernel).launch(LaunchConfig::for_num_elems(1)) };
    assert!(launched.and_then(|_| stream.synchronize()).is_err());
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: reid_engine::Result<T>) {
    assert!(matches!(&result, Err(Error::Device(cause)) if cause.contains("CUDA failed")), "{result:?}");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn after_a_fault_every_call_is_an_error_and_the_cpu_still_works() {
    let (model, options) = (synthetic::narrow_model().unwrap(), EngineOptions::default().max_batch(2));
    let on_gpu = options.clone().device(Device::Cuda(0));
    let (picture, boxes) = (Picture::new(0, 20, 40), [BoundingBox::from_size(0.0, 0.0, 20.0, 40.0); 3]);
    let frames = [Frame::new(picture.image(), &boxes)];
    let (mut engine, service) =
        (narrow(Device::Cuda(0), 2), Service::start(&model, &on_gpu, &ServiceOptions::default()).unwrap());
    let (mut gallery, shared) = (Gallery::new(&model), service.open_gallery(None).unwrap());

    // Every buffer then holds right answers to the very calls that must fail.
    let row = rows_of(engine.embed_frames(&frames)).remove(0);
    assert_eq!(rows_of(service.embed(&frames))[0], row);
    gallery.add("first", &row).unwrap();
    gallery.set_device(Device::Cuda(0)).unwrap();
    assert_eq!(gallery.search_many(&row, 1).unwrap()[0][0].source, "first");
    shared.write(|gallery| gallery.add("first", &row)).unwrap();
    let search_shared = || shared.read(|gallery| gallery.search_many(&row, 1).map(drop));
    search_shared().unwrap();

    cause_a_fault();
    for _ in 0..3 {
        assert_fails(engine.embed(&[picture.crop()]));
        assert_fails(engine.embed_frames(&frames));
        assert_fails(engine.time_network(1));
        assert_fails(service.embed(&frames));
        assert_fails(service.submit(&frames).unwrap().wait());
        assert_fails(gallery.search_many(&row, 1));
        assert_fails(search_shared());
    }
    assert!(service.set_policy(Policy::new(&model)).is_err() && Engine::new(&model, &on_gpu).is_err());

    // `search` cannot fail, so the CPU answers it, from rows that the GPU never saw.
    let opposite: Vec<_> = row.iter().map(|value| -value).collect();
    gallery.add("second", &opposite).unwrap();
    assert_eq!(gallery.search(&opposite, 1)[0].source, "second");
    let mut fallback = Engine::new(&model, &options).unwrap();
    assert!(fallback.device() == Device::Cpu && fallback.fallback_reason().is_some());
    assert!(common::distance(&embed(&mut fallback, &[picture.crop()])[0], &row) < 1e-2);
}
