//! Lays out a batch for `kernels/input/` as one upload: a job for each image, then filter taps and pixels.

pub(crate) mod fetch;
mod known_taps;
mod locator;
mod normalise;

use std::cell::RefCell;
use std::collections::HashMap;

use bytemuck::Zeroable;

use self::known_taps::KnownTaps;
pub(crate) use self::locator::{Locator, Whereabouts};
pub(super) use self::normalise::normalise;
use super::interface::{self, FetchedWindow, Filter, ResizeArgs, ResizeJob, SourceChannel};
use super::products::Cells;
use crate::backend::Job;
use crate::backend::cuda::context::{Address, Launch};
use crate::backend::cuda::fault::Result;
use crate::model::InputSpec;
use crate::pixels::{BYTES_PER_PIXEL, Colour, Conversion, Crop, Image, PixelFormat, Region, ResizeFilter, Taps};

const THREADS: usize = 256;
/// Room for a 1080p RGBA frame, beyond the room that each image has.
const SPARE_BYTES: usize = 1920 * 1080 * 4;

pub(crate) struct Resizer {
    pub input: InputSpec,
    pub cells: Cells,
    known_taps: RefCell<KnownTaps>,
}

impl Resizer {
    pub fn new(input: InputSpec, cells: Cells) -> Self {
        Self { input, cells, known_taps: RefCell::default() }
    }

    /// The halves in one image of the kernel's output.
    pub fn image_len(&self) -> usize {
        self.cells.len(self.input.height)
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

    /// The bytes of some jobs of one image, and of its pixels unless they are on the GPU.
    fn cost(&self, group: &[Job], whereabouts: Whereabouts) -> usize {
        let (window, image) = (window_of(group), group[0].crop.image);
        let pixels = match whereabouts {
            Whereabouts::Host => image.layout.bytes(window.width, window.height),
            Whereabouts::Pinned(planes) => fetch::windows(image, planes, window).map(|window| window.cost()).sum(),
            Whereabouts::Gpu(_) => 0,
        };
        pixels + group.iter().map(|job| self.job_cost(job.crop.region.width, job.crop.region.height)).sum::<usize>()
    }

    /// Fills `buffer`, which will be copied to `upload`, with as many of the first jobs as fit: at least one.
    pub fn stage(
        &self,
        jobs: &[Job],
        buffer: &mut [u8],
        upload: Address,
        mut locate: impl FnMut(Image) -> Result<Whereabouts>,
    ) -> Result<Staged> {
        let bytes = size_of::<ResizeJob>() * jobs.len();
        let (room, end, taps, fetched) = (buffer.len() - bytes, buffer.len(), HashMap::new(), Vec::new());
        let known_taps = &mut *self.known_taps.borrow_mut();
        let mut staging =
            Staging { input: &self.input, known_taps, buffer, upload, jobs: 0, bytes, end, taps, fetched };
        for of_one_image in jobs.chunk_by(|a, b| a.crop.image.is_same(&b.crop.image)) {
            let found = locate(of_one_image[0].crop.image)?;
            // Overlapping crops go up as one rectangle, and the kernel cuts them out of it.
            let apart: usize = of_one_image.chunks(1).map(|job| self.cost(job, found)).sum();
            let group_len = if self.cost(of_one_image, found) <= apart.min(room) { of_one_image.len() } else { 1 };
            for group in of_one_image.chunks(group_len) {
                let cost = self.cost(group, found);
                let is_too_large = cost > room && !matches!(found, Whereabouts::Gpu(_));
                if staging.room() < if is_too_large { self.resized_cost() } else { cost } {
                    return Ok(staging.finish());
                }
                if is_too_large { staging.add_resized(&group[0])? } else { staging.add(group, found) }
            }
        }
        Ok(staging.finish())
    }

    /// Fills `bucket` images from an upload of `jobs`.
    pub fn launch(&self, upload: Address, jobs: usize, bucket: usize, output: Address, domain_rows: Address) -> Launch {
        let (scale, shift) = self.input.scale_and_shift();
        let padded_width = self.cells.width * self.cells.pixels;
        let arguments = ResizeArgs {
            upload,
            output,
            domain_rows,
            scale,
            shift,
            height: self.input.height as i32,
            width: self.input.width as i32,
            padded_width: padded_width as i32,
            channels: self.cells.channels_per_pixel as i32,
            jobs: jobs as i32,
            filter: match self.input.resize {
                ResizeFilter::PillowBilinear => Filter::PILLOW_BILINEAR,
                ResizeFilter::PillowBicubic => Filter::PILLOW_BICUBIC,
                ResizeFilter::OpencvLinear => Filter::OPENCV_LINEAR,
                ResizeFilter::OpencvCubic => Filter::OPENCV_CUBIC,
            },
        };
        Launch::new("resize", [(self.input.height * padded_width).div_ceil(THREADS), bucket, 1], THREADS, arguments)
    }
}

fn window_of(group: &[Job]) -> Region {
    group[0].crop.image.window(group.iter().map(|job| job.crop.region)).unwrap_or(group[0].crop.region)
}

fn conversion(colour: Colour) -> interface::Conversion {
    let Conversion { black, luma, red_from_v, green_from_u, green_from_v, blue_from_u } = colour.into();
    interface::Conversion { black, luma, red_from_v, green_from_u, green_from_v, blue_from_u }
}

/// How much of a batch is in an upload buffer.
pub(crate) struct Staged {
    pub jobs: usize,
    pub bytes: usize,
    /// It runs after the upload and before the resize, if any frame is pinned.
    pub fetch: Option<Launch>,
}

struct Staging<'a> {
    input: &'a InputSpec,
    known_taps: &'a mut KnownTaps,
    buffer: &'a mut [u8],
    upload: Address,
    jobs: usize,
    bytes: usize,
    /// Fetched pixels fill the GPU's buffer from its end down to here, so they are no part of the upload.
    end: usize,
    fetched: Vec<FetchedWindow>,
    taps: HashMap<(usize, bool), interface::Taps>,
}

impl Staging<'_> {
    fn room(&self) -> usize {
        self.end - self.bytes - self.fetched.len() * fetch::TABLE_COST
    }

    fn finish(mut self) -> Staged {
        let (fetched, mut fetch) = (std::mem::take(&mut self.fetched), None);
        if !fetched.is_empty() {
            self.bytes = self.bytes.next_multiple_of(align_of::<FetchedWindow>());
            fetch = Some(fetch::launch(self.upload + self.bytes as Address, &fetched));
            self.append(bytemuck::cast_slice(&fetched));
        }
        Staged { jobs: self.jobs, bytes: self.bytes, fetch }
    }

    fn append(&mut self, bytes: &[u8]) {
        self.buffer[self.bytes..][..bytes.len()].copy_from_slice(bytes);
        self.bytes += bytes.len();
    }

    fn taps(&mut self, inputs: usize, is_down: bool) -> interface::Taps {
        *self.taps.entry((inputs, is_down)).or_insert_with(|| {
            let taps = self.known_taps.get(self.input, inputs, is_down);
            let (offset, table) = (self.bytes.next_multiple_of(align_of::<i32>()), bytemuck::cast_slice(&taps.table));
            self.bytes = offset + table.len();
            self.buffer[offset..self.bytes].copy_from_slice(table);
            interface::Taps { offset: offset as u32, stride: taps.stride as u32 }
        })
    }

    /// Copies a window of an image, and returns where its planes will be.
    fn add_pixels(&mut self, image: Image, window: Region) -> Vec<SourceChannel> {
        let mut end = self.upload + self.bytes as Address;
        image.rows(window).for_each(|row| self.append(row));
        let place = |(row, rows): (usize, usize)| {
            let samples = end;
            end += (row * rows) as Address;
            SourceChannel { samples, pitch: row as u64 }
        };
        image.layout.plane_sizes(window.width, window.height).map(place).collect()
    }

    /// Has the GPU copy a window of a pinned image, and returns where its planes will be.
    fn add_fetched(&mut self, image: Image, planes: [Address; 3], window: Region) -> Vec<SourceChannel> {
        let place = |window: fetch::Window| {
            self.end -= window.room();
            let (fetched, copy) = window.copied_to(self.upload + self.end as Address);
            self.fetched.push(fetched);
            copy
        };
        fetch::windows(image, planes, window).map(place).collect()
    }

    /// Adds crops of one image.
    fn add(&mut self, group: &[Job], whereabouts: Whereabouts) {
        let (image, mut window) = (group[0].crop.image, window_of(group));
        let planes = match whereabouts {
            Whereabouts::Host => self.add_pixels(image, window),
            Whereabouts::Pinned(planes) => self.add_fetched(image, planes, window),
            Whereabouts::Gpu(planes) => {
                window = Crop::whole(image).region;
                let planes = image.planes().zip(planes);
                planes.map(|((plane, _), samples)| SourceChannel { samples, pitch: plane.pitch as u64 }).collect()
            }
        };
        let channels = image.layout.channels();
        for &Job { crop, domain_row } in group {
            let region = crop.region.within(window);
            let job = ResizeJob {
                channels: channels.map(|channel| {
                    let plane = planes[channel.plane];
                    SourceChannel { samples: plane.samples + channel.offset as Address, ..plane }
                }),
                step: channels[1].step as i32,
                is_yuv: image.layout.colour().is_some().into(),
                conversion: image.layout.colour().map_or(Zeroable::zeroed(), conversion),
                left: region.left as i32,
                top: region.top as i32,
                across: self.taps(region.width, false),
                down: self.taps(region.height, true),
                domain_row: domain_row as i64,
            };
            let place = &mut self.buffer[self.jobs * size_of::<ResizeJob>()..][..size_of::<ResizeJob>()];
            place.copy_from_slice(bytemuck::bytes_of(&job));
            self.jobs += 1;
        }
    }

    fn add_resized(&mut self, job: &Job) -> Result<()> {
        let &InputSpec { width, height, .. } = self.input;
        let resized = self.input.resized(&job.crop);
        self.add(
            &[Job { crop: Crop::whole(Image::new(&resized, width, height, PixelFormat::Rgb)?), ..*job }],
            Whereabouts::Host,
        );
        Ok(())
    }
}
