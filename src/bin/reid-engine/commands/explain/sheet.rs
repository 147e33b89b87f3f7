//! Draws crops side by side with their activation maps.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Result, ensure};
use embedded_graphics::mono_font::MonoTextStyle;
use embedded_graphics::mono_font::iso_8859_1::FONT_8X13 as FONT;
use embedded_graphics::pixelcolor::BinaryColor;
use embedded_graphics::prelude::{DrawTarget, Drawable, OriginDimensions, Pixel, Point, Size};
use embedded_graphics::text::{Baseline, Text};
use image::imageops::{FilterType, replace, resize};
use image::{ImageBuffer, Luma, Pixel as _, Rgb, RgbImage};
use reid_engine::explain::ActivationMaps;

use crate::terminal::printable;

const TILE_WIDTH: u32 = 96;
const TILE_HEIGHT: u32 = 192;
const TILE_GAP: u32 = 2;
const HEADINGS: [&str; 4] = ["crop", "input", "identity", "domain"];
const STRIP_WIDTH: u32 = HEADINGS.len() as u32 * (TILE_WIDTH + TILE_GAP) - TILE_GAP;
const STRIPS_ACROSS: usize = 3;
const MARGIN: u32 = 16;
const LINE_HEIGHT: u32 = 16;
const STEP_X: u32 = STRIP_WIDTH + MARGIN;
const STEP_Y: u32 = TILE_HEIGHT + 2 * LINE_HEIGHT + MARGIN;
const PAPER: Rgb<u8> = Rgb([255; 3]);
const HEAT_OPACITY: f32 = 0.55;

/// One crop and its maps.
pub struct Strip {
    pub name: String,
    pub image: RgbImage,
    pub maps: ActivationMaps,
}

pub fn draw(strips: &[Strip]) -> RgbImage {
    let (across, down) = (strips.len().min(STRIPS_ACROSS) as u32, strips.len().div_ceil(STRIPS_ACROSS) as u32);
    let mut sheet = Sheet(RgbImage::from_pixel(MARGIN + across * STEP_X, MARGIN + down * STEP_Y, PAPER));
    for (strip, index) in strips.iter().zip(0..) {
        let (left, top) = (MARGIN + index % across * STEP_X, MARGIN + index / across * STEP_Y);
        sheet.write(&ending_that_fits(&strip.name), left, top);
        for ((tile, heading), column) in strip.tiles().iter().zip(HEADINGS).zip(0..) {
            let left = left + column * (TILE_WIDTH + TILE_GAP);
            replace(&mut sheet.0, tile, left.into(), (top + LINE_HEIGHT).into());
            sheet.write(heading, left, top + LINE_HEIGHT + TILE_HEIGHT + TILE_GAP);
        }
    }
    sheet.0
}

/// Fails unless the picture has the size of a sheet, and a blank margin above and to the left of every strip.
pub fn recognise(path: &Path) -> Result<()> {
    let fits = |(width, height): (u32, u32)| width % STEP_X == MARGIN && height % STEP_Y == MARGIN;
    let has_margins = |picture: RgbImage| {
        picture
            .enumerate_pixels()
            .all(|(x, y, &pixel)| pixel == PAPER || (x % STEP_X >= MARGIN && y % STEP_Y >= MARGIN))
    };
    let is_sheet =
        image::image_dimensions(path).is_ok_and(fits) && image::open(path).is_ok_and(|old| has_margins(old.into()));
    ensure!(is_sheet, "it is not a picture that `explain` drew");
    Ok(())
}

fn ending_that_fits(name: &str) -> String {
    let name = printable(name);
    match name.chars().count().saturating_sub((STRIP_WIDTH / FONT.character_size.width) as usize) {
        0 => name,
        excess => "...".chars().chain(name.chars().skip(excess + 3)).collect(),
    }
}

impl Strip {
    fn tiles(&self) -> [RgbImage; HEADINGS.len()] {
        let crop = resize(&self.image, TILE_WIDTH, TILE_HEIGHT, FilterType::CatmullRom);
        let [input, identity, domain] =
            [&self.maps.input, &self.maps.identity, &self.maps.domain].map(|map| self.overlay(&crop, map));
        [crop, input, identity, domain]
    }

    /// The crop in grey, so that its own colours are not taken for heat, under a map that is scaled to 0..1.
    fn overlay(&self, crop: &RgbImage, map: &[f32]) -> RgbImage {
        let (least, most) = map.iter().fold((f32::MAX, f32::MIN), |(least, most), &x| (least.min(x), most.max(x)));
        let scaled = ImageBuffer::from_fn(self.maps.width as u32, self.maps.height as u32, |x, y| {
            Luma([(map[y as usize * self.maps.width + x as usize] - least) / (most - least).max(f32::MIN_POSITIVE)])
        });
        let heat = resize(&scaled, TILE_WIDTH, TILE_HEIGHT, FilterType::CatmullRom);
        RgbImage::from_fn(TILE_WIDTH, TILE_HEIGHT, |x, y| {
            let (grey, colour) = (crop[(x, y)].to_luma()[0], colorous::TURBO.eval_continuous(heat[(x, y)][0].into()));
            Rgb(colour
                .as_array()
                .map(|level| (HEAT_OPACITY * f32::from(level) + (1.0 - HEAT_OPACITY) * f32::from(grey)) as u8))
        })
    }
}

/// A picture that text can be drawn on.
struct Sheet(RgbImage);

impl Sheet {
    fn write(&mut self, text: &str, left: u32, top: u32) {
        let (corner, style) = (Point::new(left as i32, top as i32), MonoTextStyle::new(&FONT, BinaryColor::On));
        let Ok(_) = Text::with_baseline(text, corner, style, Baseline::Top).draw(self);
    }
}

impl OriginDimensions for Sheet {
    fn size(&self) -> Size {
        self.0.dimensions().into()
    }
}

impl DrawTarget for Sheet {
    type Color = BinaryColor;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<BinaryColor>>>(&mut self, pixels: I) -> Result<(), Infallible> {
        pixels.into_iter().for_each(|Pixel(at, _)| self.0.put_pixel(at.x as u32, at.y as u32, Rgb([0; 3])));
        Ok(())
    }
}
