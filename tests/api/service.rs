//! Many threads on one engine, on both back ends.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use reid_engine::internal::synthetic;
use reid_engine::{
    BoundingBox, Crop, Device, EngineOptions, Error, Frame, Gallery, Image, Layout, Model, PixelFormat, Plane, Policy,
    Rejection, Service, ServiceOptions, SharedGallery, Ticket,
};

use crate::common::{ModelFile, Picture, crops, embed, engine, forgetting, narrow, pictures, rows_of};

crate::on_both_devices!(
    eight_threads_share_one_batch_and_equal_the_serial_results,
    a_ticket_outlives_its_frame_and_its_service,
    a_full_queue_refuses_a_call_or_makes_it_wait,
    a_bad_call_fails_alone,
    a_swapped_policy_holds_for_every_later_result,
);

const WHOLE: [BoundingBox; 1] = [BoundingBox { left: 0.0, top: 0.0, right: 999.0, bottom: 999.0 }];

fn whole(picture: &Picture) -> [Frame<'_>; 1] {
    [Frame::new(picture.image(), &WHOLE)]
}

fn start(model: &Model, device: Device, max_batch: usize, options: ServiceOptions) -> Service {
    Service::start(model, &EngineOptions::default().device(device).max_batch(max_batch), &options).unwrap()
}

/// Nothing runs until a batch is full.
fn patient() -> ServiceOptions {
    ServiceOptions::default().max_wait(Duration::MAX)
}

fn tiny() -> Model {
    ModelFile::tiny().load().unwrap()
}

fn eight_threads_share_one_batch_and_equal_the_serial_results(device: Device) {
    let pictures = pictures(8);
    let serial = embed(&mut narrow(device, 2), &crops(&pictures));
    let service = start(&synthetic::narrow_model().unwrap(), device, 8, patient());
    std::thread::scope(|scope| {
        for (picture, expected) in pictures.iter().zip(&serial) {
            let service = service.clone();
            scope.spawn(move || {
                assert!(&rows_of(service.embed(&whole(picture)))[0] == expected);
                assert!(&rows_of(service.submit(&whole(picture)).unwrap().wait())[0] == expected);
            });
        }
    });
    let statistics = service.statistics();
    assert_eq!((statistics.batches, statistics.boxes, statistics.queued), (2, 16, 0));
    std::thread::spawn(move || drop(service)).join().unwrap();
}

fn a_ticket_outlives_its_frame_and_its_service(device: Device) {
    let colour =
        reid_engine::Colour { matrix: reid_engine::ColourMatrix::Bt601, range: reid_engine::ColourRange::Full };
    let mut bytes = synthetic::picture(1, 20, 30);
    let boxes = [[7.0, 9.0, 15.0, 30.0], [9.0, 9.0, 1.0, 1.0], [3.0, 11.0, 30.0, 50.0]];
    let boxes = boxes.map(|[left, top, right, bottom]| BoundingBox::from_corners(left, top, right, bottom));
    let image = Image::contiguous(&bytes, 30, 40, Layout::I420(colour)).unwrap();
    let frames = [Frame::new(image, &boxes).in_domain("indoor"), Frame::new(image, &boxes[1..2])];
    let expected = narrow(device, 4).embed_frames(&frames).unwrap();

    let service = start(&synthetic::narrow_model().unwrap(), device, 4, patient());
    let mut ticket = service.submit(&frames).unwrap();
    assert_eq!(service.embed(&frames[1..]).unwrap().row(0), Err(Rejection::InvertedBox), "no batch is waited for");
    assert!(service.embed(&[]).unwrap().is_empty() && !ticket.is_ready_within(Duration::from_millis(5)));
    bytes.fill(0);
    drop(service);
    assert!(ticket.is_ready_within(Duration::ZERO) && ticket.wait().unwrap() == expected);
}

fn a_full_queue_refuses_a_call_or_makes_it_wait(device: Device) {
    let (service, picture) = (start(&tiny(), device, 1, patient().max_queued(3)), Picture::new(0, 5, 5));
    // Queueing a box takes less time than embedding it, so sooner or later the queue fills.
    let mut tickets = Vec::new();
    let refusal = (0..100_000).find_map(|_| service.try_submit(&whole(&picture)).map(|one| tickets.push(one)).err());
    assert!(matches!(refusal, Some(Error::QueueFull)));
    for _ in 0..20 {
        tickets.push(service.submit(&whole(&picture)).unwrap());
        assert!(service.statistics().queued <= 3);
    }
    let longer_than_the_queue = rows_of(service.embed(&[Frame::new(picture.image(), &[WHOLE[0]; 5])]));
    assert!(tickets.into_iter().all(|ticket| rows_of(ticket.wait()) == longer_than_the_queue[4..]));
}

fn a_bad_call_fails_alone(device: Device) {
    let (service, picture) = (start(&tiny(), device, 3, patient()), Picture::new(0, 5, 5));
    let on_gpu = |stream| {
        // SAFETY: no GPU has this address, and the engine checks that before it reads.
        let planes = [unsafe { Plane::on_gpu(256, 15, stream) }];
        [Frame::new(Image::from_planes(&planes, 5, 5, Layout::Packed(PixelFormat::Rgb)).unwrap(), &WHOLE)]
    };
    assert!(matches!(service.embed(&[whole(&picture)[0].in_domain("attic")]), Err(Error::UnknownDomain { .. })));
    assert!(service.embed(&on_gpu(2)).unwrap_err().to_string().contains("per-thread"));

    let tickets = [whole(&picture), on_gpu(0), whole(&picture)].map(|frames| service.submit(&frames).unwrap());
    let [first, bad, last] = tickets.map(Ticket::wait);
    assert!(matches!(bad, Err(Error::InvalidInput(cause)) if cause.contains("GPU")));
    let expected = embed(&mut engine(&tiny(), device, 1), &[picture.crop()]);
    assert!(rows_of(first) == expected && rows_of(last) == expected);
}

fn a_swapped_policy_holds_for_every_later_result(device: Device) {
    let (model, pictures) = (synthetic::narrow_model().unwrap(), pictures(2));
    let service = start(&model, device, 2, ServiceOptions::default());
    let frames = [whole(&pictures[0])[0], whole(&pictures[1])[0]];
    let rows = rows_of(service.embed(&frames));
    let gallery = service.share(Gallery::new(&model));
    gallery.write(|gallery| gallery.add_many(&["ann", "bob"], &rows.concat())).unwrap();
    let nearest =
        |gallery: &SharedGallery| gallery.read(|rows_now| Ok(rows_now.search(&rows[0], 1)[0].source.to_owned()));
    assert_eq!(nearest(&gallery).unwrap(), "ann");

    let is_swapped = AtomicBool::new(false);
    let embed_until_swapped = || loop {
        let (was_swapped, found) = (is_swapped.load(SeqCst), service.embed(&frames).unwrap());
        assert!(found.row(1) == Ok(&rows[1][..]));
        if was_swapped {
            return assert_eq!(found.row(0), Err(Rejection::Suppressed));
        }
    };
    std::thread::scope(|scope| {
        (0..2).for_each(|_| drop(scope.spawn(embed_until_swapped)));
        let swap = service.set_policy(forgetting(&model, &rows[0]));
        is_swapped.store(true, SeqCst);
        swap.unwrap();
    });
    assert_eq!(nearest(&gallery).unwrap(), "bob");
    assert!(!gallery.write(|gallery| gallery.add("ann again", &rows[0])).unwrap());
    assert!(nearest(&service.share(Gallery::new(&tiny()))).is_err(), "a gallery that the policy cannot judge");

    assert!(matches!(service.set_policy(Policy::new(&tiny())), Err(Error::Policy(_))));
    assert_eq!(service.embed(&frames).unwrap().row(0), Err(Rejection::Suppressed), "the old policy stays");
    service.set_policy(Policy::new(&model)).unwrap();
    assert!(rows_of(service.embed(&frames)) == rows);
}

#[test]
fn a_lone_call_runs_after_the_longest_wait() {
    let (wait, picture) = (Duration::from_millis(30), Picture::new(0, 5, 5));
    let service = start(&tiny(), Device::Cpu, 8, ServiceOptions::default().max_wait(wait));
    let started = std::time::Instant::now();
    assert!(service.submit(&whole(&picture)).unwrap().is_ready_within(Duration::from_secs(60)));
    assert!(started.elapsed() >= wait);
    assert!(Service::start(&tiny(), &EngineOptions::default(), &ServiceOptions::default().max_queued(0)).is_err());
}

/// These fail by not compiling.
const _: () = {
    const fn is_shared<T: Send + Sync>() {}
    const fn is_plain<T: Copy + Send + Sync + std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    const fn is_sent<T: Send>() {}
    is_shared::<(Service, Gallery, SharedGallery, reid_engine::PinnedBuffer)>();
    is_plain::<(Image, Crop, Frame)>();
    is_sent::<Ticket>();
};
