//! Frames in every layout and kind of memory, and whatever boxes a detector gives.

use cudarc::driver::{CudaContext, DevicePtr};
use reid_engine::internal::synthetic;
use reid_engine::{
    BoundingBox, Colour, ColourMatrix, ColourRange, Crop, Device, Engine, Error, Frame, Image, Layout, PinnedBuffer,
    PixelFormat, Plane, Region, Rejection, Service,
};

use crate::common::{Picture, distance, embed, engine, narrow, rows_of};

crate::on_both_devices!(
    any_number_of_boxes_in_many_frames_gives_that_many_rows_in_order,
    bad_boxes_are_marked_in_their_own_slots_and_the_rest_are_clipped,
    every_packed_format_with_padded_rows_equals_its_rgb_twin,
    yuv_with_padded_rows_and_odd_origins_matches_its_rgb,
    each_frame_has_its_own_domain,
    frames_that_overfill_an_upload_give_the_rows_that_each_gives_alone,
);

const WIDTH: usize = 37;
const HEIGHT: usize = 51;
const PITCH: usize = 4 * WIDTH + 5;
const HD: Colour = Colour { matrix: ColourMatrix::Bt709, range: ColourRange::Limited };
/// Odd and even origins, the last row and column, and one pixel.
const BOXES: [BoundingBox; 3] = [
    BoundingBox { left: 3.0, top: 5.0, right: 37.0, bottom: 51.0 },
    BoundingBox { left: 8.0, top: 7.0, right: 19.0, bottom: 40.0 },
    BoundingBox { left: 35.0, top: 1.0, right: 36.0, bottom: 2.0 },
];

/// Each colour, with the published weights of V in red, U and V in green, and U in blue.
const COLOURS: [(ColourMatrix, ColourRange, [f64; 4]); 4] = [
    (ColourMatrix::Bt601, ColourRange::Limited, [1.596027, 0.391762, 0.812968, 2.017232]),
    (ColourMatrix::Bt601, ColourRange::Full, [1.402, 0.344136, 0.714136, 1.772]),
    (ColourMatrix::Bt709, ColourRange::Limited, [1.792741, 0.213249, 0.532909, 2.112402]),
    (ColourMatrix::Bt709, ColourRange::Full, [1.5748, 0.187324, 0.468124, 1.8556]),
];

fn in_boxes(engine: &mut Engine, image: Image) -> Vec<Vec<f32>> {
    rows_of(engine.embed_frames(&[Frame::new(image, &BOXES)]))
}

/// Rows `PITCH` apart, with no padding after the last.
fn padded(bytes: &[u8], row: usize) -> Vec<u8> {
    bytes.chunks(row).collect::<Vec<_>>().join(&vec![9; PITCH - row][..])
}

struct Yuv {
    width: usize,
    luma: Vec<u8>,
    /// U and V for each square of four pixels.
    chroma: Vec<[u8; 2]>,
}

impl Yuv {
    fn new(width: usize, height: usize) -> Self {
        let chroma = synthetic::picture(2, width.div_ceil(2), height.div_ceil(2));
        let luma = synthetic::picture(1, width, height).into_iter().step_by(3).collect();
        Self { width, luma, chroma: chroma.chunks(3).map(|pixel| [pixel[1], pixel[2]]).collect() }
    }

    fn nv12(&self) -> Vec<u8> {
        [&self.luma, self.chroma.as_flattened()].concat()
    }

    fn rgb(&self, range: ColourRange, [rv, gu, gv, bu]: [f64; 4]) -> Vec<f64> {
        let pixel = |(index, &y): (usize, &u8)| {
            let square = index / self.width / 2 * self.width.div_ceil(2) + index % self.width / 2;
            let [u, v] = self.chroma[square].map(|level| f64::from(level) - 128.0);
            let luma = if range == ColourRange::Full { f64::from(y) } else { 1.164384 * (f64::from(y) - 16.0) };
            [luma + rv * v, luma - gu * u - gv * v, luma + bu * u].map(|level| level.clamp(0.0, 255.0))
        };
        self.luma.iter().enumerate().flat_map(pixel).collect()
    }
}

fn any_number_of_boxes_in_many_frames_gives_that_many_rows_in_order(device: Device) {
    const MAX: usize = 3;
    let (mut engine, pictures) = (narrow(device, MAX), [1, 2, 3].map(|seed| Picture::new(seed, WIDTH, HEIGHT)));
    let region = |index: usize| Region { left: index, top: 3 * index, width: 9 + index, height: 20 };
    let cut: Vec<_> = (0..3 * MAX + 1).map(|index| pictures[index / 4].cut(region(index))).collect();
    let alone: Vec<_> = cut.iter().flat_map(|crop| embed(&mut engine, &[crop.crop()])).collect();
    assert!(alone.windows(2).all(|pair| distance(&pair[0], &pair[1]) > 0.01));

    let boxes: Vec<_> =
        (0..3 * MAX + 1).map(|i| i as f32).map(|i| BoundingBox::from_size(i, 3.0 * i, 9.0 + i, 20.0)).collect();
    for count in [0, 1, MAX, MAX + 1, 3 * MAX + 1, 1] {
        let mut frames = vec![Frame::new(pictures[2].image(), &[])];
        frames
            .extend(boxes[..count].chunks(4).zip(&pictures).map(|(boxes, picture)| Frame::new(picture.image(), boxes)));
        assert!(rows_of(engine.embed_frames(&frames)) == alone[..count], "{count} boxes");
    }
}

fn bad_boxes_are_marked_in_their_own_slots_and_the_rest_are_clipped(device: Device) {
    let inside = |left, top, width, height| Ok(Region { left, top, width, height });
    let cases = [
        ([f32::NAN, 0.0, 9.0, 9.0], Err(Rejection::NonFiniteBox)),
        ([-4.0, -9.5, 12.0, 30.0], inside(0, 0, 12, 30)),
        ([0.0, 0.0, f32::INFINITY, 9.0], Err(Rejection::NonFiniteBox)),
        ([5.0, 5.0, 5.0, 20.0], Err(Rejection::EmptyBox)),
        ([5.0, 5.1, 15.0, 5.3], Err(Rejection::EmptyBox)),
        ([20.0, 30.0, 1e30, 90.0], inside(20, 30, 17, 21)),
        ([20.0, 5.0, 10.0, 30.0], Err(Rejection::InvertedBox)),
        ([5.0, 30.0, 10.0, 5.0], Err(Rejection::InvertedBox)),
        ([2.5, 3.5, 20.4, 40.6], inside(2, 4, 18, 37)),
        ([37.0, 0.0, 50.0, 20.0], Err(Rejection::OutsideFrame)),
        ([3.0, -20.0, 9.0, 0.0], Err(Rejection::OutsideFrame)),
    ];
    let (mut engine, picture) = (narrow(device, 2), Picture::new(4, WIDTH, HEIGHT));
    let boxes = cases.map(|([left, top, right, bottom], _)| BoundingBox::from_corners(left, top, right, bottom));
    let found = engine.embed_frames(&[Frame::new(picture.image(), &boxes)]).unwrap();
    assert_eq!(found.len(), cases.len());
    for ((row, values), (edges, expected)) in found.iter().zip(found.values().chunks(found.dimension())).zip(cases) {
        let expected = expected.map(|region| embed(&mut engine, &[picture.cut(region).crop()]).remove(0));
        assert!(row.map(<[f32]>::to_vec) == expected, "{edges:?}");
        assert!(values == expected.unwrap_or(vec![0.0; found.dimension()]));
    }
}

fn every_packed_format_with_padded_rows_equals_its_rgb_twin(device: Device) {
    let (mut engine, picture) = (narrow(device, 4), Picture::new(5, WIDTH, HEIGHT));
    let expected = in_boxes(&mut engine, picture.image());
    for (format, order) in
        [(PixelFormat::Bgr, &[2, 1, 0][..]), (PixelFormat::Rgba, &[0, 1, 2, 1]), (PixelFormat::Bgra, &[2, 1, 0, 1])]
    {
        let bytes: Vec<_> = picture.pixels.chunks(3).flat_map(|pixel| order.iter().map(|&i| pixel[i])).collect();
        let bytes = padded(&bytes, order.len() * WIDTH);
        assert!(in_boxes(&mut engine, Image::with_pitch(&bytes, WIDTH, HEIGHT, PITCH, format).unwrap()) == expected);
    }
}

fn yuv_with_padded_rows_and_odd_origins_matches_its_rgb(device: Device) {
    let (mut engine, yuv) = (narrow(device, 4), Yuv::new(WIDTH, HEIGHT));
    let (luma, pairs) = (padded(&yuv.luma, WIDTH), padded(yuv.chroma.as_flattened(), WIDTH + 1));
    let [u, v] = [0, 1].map(|which| yuv.chroma.iter().map(|pair| pair[which]).collect::<Vec<_>>());
    let (half, v) = (WIDTH.div_ceil(2), padded(&v, WIDTH.div_ceil(2)));
    let nv12 = [Plane::new(&luma, PITCH), Plane::new(&pairs, PITCH)];
    let i420 = [Plane::new(&luma, PITCH), Plane::new(&u, half), Plane::new(&v, PITCH)];

    let mut seen: Vec<Vec<f32>> = Vec::new();
    for (matrix, range, weights) in COLOURS {
        let colour = Colour { matrix, range };
        let pixels = yuv.rgb(range, weights).into_iter().map(|level| level.round() as u8).collect();
        let twin = in_boxes(&mut engine, Picture { pixels, width: WIDTH, height: HEIGHT }.image());
        let found = in_boxes(&mut engine, Image::from_planes(&nv12, WIDTH, HEIGHT, Layout::Nv12(colour)).unwrap());
        assert!(found.iter().zip(&twin).all(|(found, twin)| distance(found, twin) < 2e-3), "{colour:?}");
        assert!(
            in_boxes(&mut engine, Image::from_planes(&i420, WIDTH, HEIGHT, Layout::I420(colour)).unwrap()) == found
        );
        assert!(seen.iter().all(|other| distance(other, &found[0]) > 1e-2), "{colour:?} is like another");
        seen.push(found[0].clone());
    }
}

#[test]
fn yuv_becomes_the_nearest_levels_to_the_published_formula() {
    // At the model's own size, resizing changes nothing.
    let model = synthetic::narrow_model().unwrap();
    let (width, height) = (model.input().width, model.input().height);
    let mut yuv = Yuv::new(width, height);
    let mut random = fastrand::Rng::with_seed(0);
    yuv.luma.iter_mut().chain(yuv.chroma.as_flattened_mut()).for_each(|level| *level = random.u8(..));
    for (matrix, range, weights) in COLOURS {
        let bytes = yuv.nv12();
        let image = Image::contiguous(&bytes, width, height, Layout::Nv12(Colour { matrix, range })).unwrap();
        let mut levels = model.input().resized(&Crop::whole(image)).into_iter().zip(yuv.rgb(range, weights));
        assert!(levels.all(|(found, exact)| (f64::from(found) - exact).abs() < 0.501), "{matrix:?} {range:?}");
    }
}

fn each_frame_has_its_own_domain(device: Device) {
    let (mut engine, picture) = (narrow(device, 4), Picture::new(3, WIDTH, HEIGHT));
    let whole = [BoundingBox::from_size(0.0, 0.0, WIDTH as f32, HEIGHT as f32)];
    let frames = synthetic::DOMAINS.map(|name| Frame::new(picture.image(), &whole).in_domain(name));
    let expected = embed(&mut engine, &synthetic::DOMAINS.map(|name| picture.crop().in_domain(name)));
    assert!(rows_of(engine.embed_frames(&frames)) == expected && expected[0] != expected[1]);
}

fn frames_that_overfill_an_upload_give_the_rows_that_each_gives_alone(device: Device) {
    // The second is 8.2 MB, which leaves no room for the first or the third.
    let pictures = [(1, 300, 200), (2, 2540, 1080), (3, 300, 200)].map(|(seed, w, h)| Picture::new(seed, w, h));
    let (model, whole) = (synthetic::narrow_model().unwrap(), [BoundingBox::from_size(0.0, 0.0, 9e3, 9e3)]);
    let resized = pictures.each_ref().map(|picture| Picture {
        pixels: model.input().resized(&picture.crop()),
        width: 24,
        height: 48,
    });
    let mut engine = engine(&model, device, 3);
    let found = rows_of(engine.embed_frames(&pictures.each_ref().map(|picture| Frame::new(picture.image(), &whole))));
    assert!(found == embed(&mut engine, &resized.each_ref().map(Picture::crop)));
}

#[test]
fn planes_that_cannot_be_right_are_refused() {
    let bytes = [0; 24];
    let fault = |planes: &[Plane]| Image::from_planes(planes, 4, 4, Layout::Nv12(HD)).unwrap_err().to_string();
    let luma = Plane::new(&bytes, 4);
    // SAFETY: it is never embedded.
    let on_gpu = unsafe { Plane::on_gpu(256, 4, 0) };
    assert!(fault(&[luma]).contains("has 2 planes, not 1"));
    assert!(fault(&[luma, Plane::new(&bytes, 3)]).contains("rows of 4 bytes in plane 1, more than its pitch of 3"));
    assert!(fault(&[luma, Plane::new(&bytes[..7], 4)]).contains("has 8 bytes in plane 1, not 7"));
    assert!(fault(&[luma, on_gpu]).contains("both in host memory and on the GPU"));
    assert!(Image::contiguous(&bytes, 4, 4, Layout::I420(HD)).is_ok());
    assert!(Image::contiguous(&bytes[1..], 4, 4, Layout::I420(HD)).is_err());
}

fn nv12(planes: [Plane; 2]) -> Image {
    Image::from_planes(&planes, WIDTH, HEIGHT, Layout::Nv12(HD)).unwrap()
}

#[test]
#[ignore = "needs a CUDA driver"]
fn frames_in_gpu_and_pinned_memory_equal_their_twins_in_host_memory() {
    let (bytes, chroma) = (Yuv::new(WIDTH, HEIGHT).nv12(), WIDTH * HEIGHT);
    let mut engine = narrow(Device::Cuda(0), 2);
    let expected = in_boxes(&mut engine, Image::contiguous(&bytes, WIDTH, HEIGHT, Layout::Nv12(HD)).unwrap());

    let mut pinned = PinnedBuffer::new(0, bytes.len()).unwrap();
    pinned.copy_from_slice(&bytes);
    for said_to_be_pinned in [&pinned[..], &bytes] {
        let (luma, pairs) = said_to_be_pinned.split_at(chroma);
        assert!(in_boxes(&mut engine, nv12([Plane::pinned(luma, WIDTH), Plane::pinned(pairs, WIDTH + 1)])) == expected);
    }

    let options = reid_engine::EngineOptions::default().device(Device::Cuda(0)).max_batch(2);
    let service = Service::start(engine.model(), &options, &Default::default()).unwrap();
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    for through_a_ticket in [false, true] {
        // Nothing waits for this upload but the engine.
        let memory = stream.clone_htod(&bytes).unwrap();
        let (address, handle) = (memory.device_ptr(&stream).0, stream.cu_stream() as usize);
        // SAFETY: the memory and the stream outlive the calls.
        let plane = |offset: usize, pitch| unsafe { Plane::on_gpu(address + offset as u64, pitch, handle) };
        let frames = [Frame::new(nv12([plane(0, WIDTH), plane(chroma, WIDTH + 1)]), &BOXES)];
        let found =
            if through_a_ticket { service.submit(&frames).unwrap().wait() } else { engine.embed_frames(&frames) };
        assert!(rows_of(found) == expected);

        let past_the_end = Frame::new(nv12([plane(0, WIDTH), plane(chroma, 1 << 30)]), &BOXES);
        assert!(matches!(engine.embed_frames(&[frames[0], past_the_end]), Err(Error::InvalidInput(_))));
    }
}
