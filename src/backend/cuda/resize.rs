//! Lays out a batch for `kernels/resize.cu` as one upload: a job for each image, then filter taps and pixels.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};

use super::context::{Address, Launch};
use super::conv::Cells;
use crate::backend::Job;
use crate::error::Result;
use crate::model::InputSpec;
use crate::pixels::{BYTES_PER_PIXEL, Conversion, Crop, Image, PixelFormat, Region, Taps};

const THREADS: usize = 256;
/// Room for a 1080p RGBA frame, beyond the room that each image has.
const SPARE_BYTES: usize = 1920 * 1080 * 4;

/// The addresses of an image's planes, if the GPU can read them where they are.
pub(crate) type InPlace = Option<[Address; 3]>;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TapsPlace {
    offset: u32,
    stride: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SourceChannel {
    samples: Address,
    pitch: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ResizeJob {
    channels: [SourceChannel; 3],
    step: u32,
    is_yuv: u32,
    conversion: Conversion,
    left: u32,
    top: u32,
    across: TapsPlace,
    down: TapsPlace,
    domain_row: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    upload: Address,
    output: Address,
    domain_rows: Address,
    scale: [f32; 3],
    shift: [f32; 3],
    height: u32,
    width: u32,
    padded_width: u32,
    channels: u32,
    jobs: u32,
    filter: u32,
}

pub(crate) struct Resizer {
    pub input: InputSpec,
    pub cells: Cells,
}

impl Resizer {
    /// The halves in one image of the kernel's output.
    pub fn image_len(&self) -> usize {
        self.input.height * self.cells.width * self.cells.channels()
    }

    /// The size of an upload buffer. It never has to grow: a batch that does not fit is cut short, and a crop that does
    /// not fit alone is resized on the host, to the same bits.
    pub fn capacity(&self, max_batch: usize) -> usize {
        2 * max_batch * self.resized_cost() + SPARE_BYTES
    }

    /// The bytes of a job and its taps.
    fn job_cost(&self, width: usize, height: usize) -> usize {
        let axis = |inputs, outputs| outputs * Taps::stride(self.input.resize, inputs, outputs) * size_of::<i32>();
        size_of::<ResizeJob>() + axis(width, self.input.width) + axis(height, self.input.height) + align_of::<i32>()
    }

    fn resized_cost(&self) -> usize {
        let InputSpec { width, height, .. } = self.input;
        width * height * BYTES_PER_PIXEL + self.job_cost(width, height)
    }

    /// The bytes of some jobs of one image, and of its pixels unless they are read in place.
    fn cost(&self, group: &[Job], in_place: InPlace) -> usize {
        let (window, layout) = (window_of(group), group[0].crop.image.layout);
        let pixels = if in_place.is_some() { 0 } else { layout.bytes(window.width, window.height) };
        pixels + group.iter().map(|job| self.job_cost(job.crop.region.width, job.crop.region.height)).sum::<usize>()
    }

    /// Fills `buffer`, which will be copied to `upload`, with as many of the first jobs as fit: at least one.
    pub fn stage(
        &self,
        jobs: &[Job],
        buffer: &mut [u8],
        upload: Address,
        mut locate: impl FnMut(Image) -> Result<InPlace>,
    ) -> Result<Staged> {
        let (table, taps) = (size_of::<ResizeJob>() * jobs.len(), HashMap::new());
        let room = buffer.len() - table;
        let mut staging = Staging { input: &self.input, buffer, upload, done: Staged { jobs: 0, bytes: table }, taps };
        for of_one_image in jobs.chunk_by(|a, b| a.crop.image.is_same(&b.crop.image)) {
            let in_place = locate(of_one_image[0].crop.image)?;
            // Overlapping crops go up as one rectangle, and the kernel cuts them out of it.
            let apart: usize = of_one_image.chunks(1).map(|job| self.cost(job, in_place)).sum();
            let group_len = if self.cost(of_one_image, in_place) <= apart.min(room) { of_one_image.len() } else { 1 };
            for group in of_one_image.chunks(group_len) {
                let cost = self.cost(group, in_place);
                let is_too_large = cost > room && in_place.is_none();
                if staging.done.bytes + if is_too_large { self.resized_cost() } else { cost } > staging.buffer.len() {
                    return Ok(staging.done);
                }
                if is_too_large { staging.add_resized(&group[0])? } else { staging.add(group, in_place) }
            }
        }
        Ok(staging.done)
    }

    /// Fills `bucket` images from an upload of `jobs`.
    pub fn launch(&self, upload: Address, jobs: usize, bucket: usize, output: Address, domain_rows: Address) -> Launch {
        let (scale, shift) = self.input.scale_and_shift();
        let padded_width = self.cells.width * self.cells.pixels;
        let arguments = Arguments {
            upload,
            output,
            domain_rows,
            scale,
            shift,
            height: self.input.height as u32,
            width: self.input.width as u32,
            padded_width: padded_width as u32,
            channels: self.cells.channels_per_pixel as u32,
            jobs: jobs as u32,
            filter: self.input.resize as u32,
        };
        Launch::new("resize", [(self.input.height * padded_width).div_ceil(THREADS), bucket, 1], THREADS, arguments)
    }
}

fn window_of(group: &[Job]) -> Region {
    group[0].crop.image.window(group.iter().map(|job| job.crop.region)).unwrap_or(group[0].crop.region)
}

/// How much of a batch is in an upload buffer.
#[derive(Clone, Copy)]
pub(crate) struct Staged {
    pub jobs: usize,
    pub bytes: usize,
}

struct Staging<'a> {
    input: &'a InputSpec,
    buffer: &'a mut [u8],
    upload: Address,
    done: Staged,
    taps: HashMap<(usize, usize, bool), TapsPlace>,
}

impl Staging<'_> {
    fn append(&mut self, bytes: &[u8]) {
        self.buffer[self.done.bytes..][..bytes.len()].copy_from_slice(bytes);
        self.done.bytes += bytes.len();
    }

    fn taps(&mut self, inputs: usize, outputs: usize, is_down: bool) -> TapsPlace {
        if let Some(&place) = self.taps.get(&(inputs, outputs, is_down)) {
            return place;
        }
        let taps = if is_down { Taps::down } else { Taps::across }(self.input.resize, inputs, outputs);
        self.done.bytes = self.done.bytes.next_multiple_of(align_of::<i32>());
        let place = TapsPlace { offset: self.done.bytes as u32, stride: taps.stride as u32 };
        self.append(bytemuck::cast_slice(&taps.table));
        self.taps.insert((inputs, outputs, is_down), place);
        place
    }

    /// Copies a window of an image, and returns where its planes will be.
    fn add_pixels(&mut self, image: Image, window: Region) -> Vec<SourceChannel> {
        let mut end = self.upload + self.done.bytes as Address;
        image.rows(window).for_each(|row| self.append(row));
        let place = |(row, rows): (usize, usize)| {
            let samples = end;
            end += (row * rows) as Address;
            SourceChannel { samples, pitch: row as u64 }
        };
        image.layout.plane_sizes(window.width, window.height).map(place).collect()
    }

    /// Adds crops of one image.
    fn add(&mut self, group: &[Job], in_place: InPlace) {
        let image = group[0].crop.image;
        let window = if in_place.is_some() { Crop::whole(image).region } else { window_of(group) };
        let planes = match in_place {
            Some(addresses) => (image.planes().zip(addresses))
                .map(|((plane, _), samples)| SourceChannel { samples, pitch: plane.pitch as u64 })
                .collect(),
            None => self.add_pixels(image, window),
        };
        let channels = image.layout.channels();
        for &Job { crop, domain_row } in group {
            let region = crop.region.within(window);
            let job = ResizeJob {
                channels: channels.map(|channel| {
                    let plane = planes[channel.plane];
                    SourceChannel { samples: plane.samples + channel.offset as Address, ..plane }
                }),
                step: channels[1].step as u32,
                is_yuv: image.layout.colour().is_some().into(),
                conversion: image.layout.colour().map_or(Conversion::zeroed(), Conversion::from),
                left: region.left as u32,
                top: region.top as u32,
                across: self.taps(region.width, self.input.width, false),
                down: self.taps(region.height, self.input.height, true),
                domain_row: domain_row as u64,
            };
            let place = &mut self.buffer[self.done.jobs * size_of::<ResizeJob>()..][..size_of::<ResizeJob>()];
            place.copy_from_slice(bytemuck::bytes_of(&job));
            self.done.jobs += 1;
        }
    }

    fn add_resized(&mut self, job: &Job) -> Result<()> {
        let &InputSpec { width, height, .. } = self.input;
        let resized = self.input.resized(&job.crop);
        self.add(&[Job { crop: Crop::whole(Image::new(&resized, width, height, PixelFormat::Rgb)?), ..*job }], None);
        Ok(())
    }
}
