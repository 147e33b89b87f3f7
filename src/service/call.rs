//! A call in the form that crosses to the worker thread.

use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::lock;
use crate::counters::Counters;
use crate::engine::{Embeddings, Frame, Rejection, Slot};
use crate::error::Result;
use crate::pixels::{Crop, Image, Layout, Region};

pub(super) struct Call {
    /// Before `reply`, so that borrowed frames are dropped before their owner wakes.
    pub frames: Vec<HeldFrame>,
    pub reply: SyncSender<Result<Embeddings>>,
    pub made: Instant,
    pub counters: Arc<Mutex<Counters>>,
}

impl Call {
    fn regions(&self) -> impl Iterator<Item = &Result<Region, Rejection>> {
        self.frames.iter().flat_map(|frame| &frame.regions)
    }

    pub fn box_count(&self) -> usize {
        self.frames.iter().map(|frame| frame.regions.len()).sum()
    }

    /// The boxes that the network has to run for.
    pub fn crop_count(&self) -> usize {
        self.regions().flatten().count()
    }

    pub fn finish(self, result: Result<Embeddings>) {
        let rows = || result.iter().flat_map(Embeddings::iter);
        let (embedded, suppressed) =
            (rows().flatten().count(), rows().filter(|row| *row == Err(Rejection::Suppressed)).count());
        let boxes = [embedded, suppressed, self.box_count() - embedded - suppressed];
        lock(&self.counters).count(self.frames.len(), boxes, self.made.elapsed());
        drop(self.frames);
        // Its ticket may have been dropped.
        let _ = self.reply.send(result);
    }

    /// Answers a call that has no crops, and so needs no engine.
    pub fn finish_empty(self, dimension: usize) {
        let embeddings = Embeddings::empty(dimension).spread(self.regions().map(|region| region.err()));
        self.finish(Ok(embeddings));
    }
}

pub(super) struct HeldFrame {
    pixels: Pixels,
    regions: Vec<Result<Region, Rejection>>,
    domain: Option<String>,
}

enum Pixels {
    InPlace(Image<'static>),
    Copied { bytes: Vec<u8>, window: Region, layout: Layout },
}

impl HeldFrame {
    fn new(frame: Frame, pixels: Pixels) -> Self {
        Self { pixels, regions: frame.regions().collect(), domain: frame.domain.map(String::from) }
    }

    /// # Safety
    /// The frame's pixels must outlive the result.
    pub unsafe fn borrowing(frame: Frame) -> Self {
        // SAFETY: the caller's promise.
        Self::new(frame, Pixels::InPlace(unsafe { std::mem::transmute::<Image<'_>, Image<'static>>(frame.image) }))
    }

    /// Copies the rectangle that holds the boxes, unless it is on the GPU.
    pub fn copying(frame: Frame) -> Self {
        let image = frame.image;
        let copy = || {
            let window =
                image.window(frame.regions().flatten()).unwrap_or(Region { left: 0, top: 0, width: 1, height: 1 });
            Pixels::Copied { bytes: image.rows(window).collect::<Vec<_>>().concat(), window, layout: image.layout }
        };
        Self::new(frame, image.if_on_gpu().map_or_else(copy, Pixels::InPlace))
    }

    pub fn slots(&self) -> Result<impl Iterator<Item = Slot<'_>>> {
        let (image, window) = match &self.pixels {
            &Pixels::InPlace(image) => (image, Crop::whole(image).region),
            Pixels::Copied { bytes, window, layout } => {
                (Image::contiguous(bytes, window.width, window.height, *layout)?, *window)
            }
        };
        let crop = move |region: Region| Crop { image, region: region.within(window), domain: self.domain.as_deref() };
        Ok(self.regions.iter().map(move |region| region.map(crop)))
    }
}
