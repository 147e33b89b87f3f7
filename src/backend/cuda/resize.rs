//! Lays out a batch for `kernels/resize.cu` as one upload: a job for each image, then filter taps and pixels.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};

use super::context::{Address, Launch};
use super::conv::Cells;
use crate::backend::Job;
use crate::error::Result;
use crate::model::InputSpec;
use crate::pixels::{BYTES_PER_PIXEL, Crop, Image, PixelFormat, Region, Taps};

const THREADS: usize = 256;
/// Room for a 1080p frame, beyond the room that each image has.
const SPARE_BYTES: usize = 1920 * 1080 * BYTES_PER_PIXEL;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TapsPlace {
    offset: u32,
    stride: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ResizeJob {
    pixels: u32,
    pitch: u32,
    left: u32,
    top: u32,
    across: TapsPlace,
    down: TapsPlace,
    is_bgr: u32,
    domain_row: u32,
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
    jobs: u64,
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

    /// The size of an upload buffer. It never has to grow: a crop that does not fit is resized on the host, to the
    /// same bits.
    pub fn capacity(&self, max_batch: usize) -> usize {
        max_batch * (size_of::<ResizeJob>() + 2 * self.resized_cost()) + SPARE_BYTES
    }

    fn taps_bytes(&self, width: usize, height: usize) -> usize {
        let axis = |inputs, outputs| outputs * Taps::stride(self.input.resize, inputs, outputs) * size_of::<i32>();
        axis(width, self.input.width) + axis(height, self.input.height) + align_of::<i32>()
    }

    fn resized_cost(&self) -> usize {
        let InputSpec { width, height, .. } = self.input;
        width * height * BYTES_PER_PIXEL + self.taps_bytes(width, height)
    }

    /// Fills `buffer`, and returns how much of it to upload.
    pub fn stage(&self, jobs: &[Job], buffer: &mut [u8]) -> Result<usize> {
        let used = jobs.len() * size_of::<ResizeJob>();
        let mut staging = Staging { input: &self.input, buffer, used, jobs_done: 0, taps: HashMap::new() };
        for of_one_image in jobs.chunk_by(|a, b| a.crop.image.is_same(&b.crop.image)) {
            // Overlapping crops go up as one rectangle, and the kernel cuts them out of it.
            let apart: usize = of_one_image.iter().map(|job| job.crop.region.bytes()).sum();
            let group_len = if bounds(of_one_image).bytes() <= apart { of_one_image.len() } else { 1 };
            for group in of_one_image.chunks(group_len) {
                let taps = group.iter().map(|job| self.taps_bytes(job.crop.region.width, job.crop.region.height));
                let reserved = (jobs.len() - staging.jobs_done - group.len()) * self.resized_cost();
                if staging.used + bounds(group).bytes() + taps.sum::<usize>() + reserved <= staging.buffer.len() {
                    staging.add(group);
                } else {
                    group.iter().try_for_each(|job| staging.add_resized(job))?;
                }
            }
        }
        Ok(staging.used)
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
            jobs: jobs as u64,
        };
        Launch::new("resize", [(self.input.height * padded_width).div_ceil(THREADS), bucket, 1], THREADS, arguments)
    }
}

fn bounds(jobs: &[Job]) -> Region {
    jobs.iter().fold(jobs[0].crop.region, |bounds, job| bounds.union(job.crop.region))
}

struct Staging<'a> {
    input: &'a InputSpec,
    buffer: &'a mut [u8],
    used: usize,
    jobs_done: usize,
    taps: HashMap<(usize, usize), TapsPlace>,
}

impl Staging<'_> {
    fn append(&mut self, bytes: &[u8]) {
        self.buffer[self.used..][..bytes.len()].copy_from_slice(bytes);
        self.used += bytes.len();
    }

    fn taps(&mut self, inputs: usize, outputs: usize) -> TapsPlace {
        if let Some(&place) = self.taps.get(&(inputs, outputs)) {
            return place;
        }
        let taps = Taps::new(self.input.resize, inputs, outputs);
        self.used = self.used.next_multiple_of(align_of::<i32>());
        let place = TapsPlace { offset: self.used as u32, stride: taps.stride as u32 };
        self.append(bytemuck::cast_slice(&taps.table));
        self.taps.insert((inputs, outputs), place);
        place
    }

    /// Adds crops of one image, with the pixels that bound them.
    fn add(&mut self, group: &[Job]) {
        let (image, copied, pixels) = (group[0].crop.image, bounds(group), self.used);
        image.rows(copied).for_each(|row| self.append(row));
        for &Job { crop: Crop { region, .. }, domain_row } in group {
            let job = ResizeJob {
                pixels: pixels as u32,
                pitch: (copied.width * BYTES_PER_PIXEL) as u32,
                left: (region.left - copied.left) as u32,
                top: (region.top - copied.top) as u32,
                across: self.taps(region.width, self.input.width),
                down: self.taps(region.height, self.input.height),
                is_bgr: (image.format == PixelFormat::Bgr).into(),
                domain_row: domain_row as u32,
            };
            let place = &mut self.buffer[self.jobs_done * size_of::<ResizeJob>()..][..size_of::<ResizeJob>()];
            place.copy_from_slice(bytemuck::bytes_of(&job));
            self.jobs_done += 1;
        }
    }

    fn add_resized(&mut self, job: &Job) -> Result<()> {
        let &InputSpec { width, height, .. } = self.input;
        let resized = self.input.resized(&job.crop);
        self.add(&[Job { crop: Crop::whole(Image::new(&resized, width, height, PixelFormat::Rgb)?), ..*job }]);
        Ok(())
    }
}
