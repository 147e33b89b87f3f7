//! Decodes a picture to upright RGB. The content decides the format, not the name.

mod jpeg;

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage};
use reid_engine::{Crop, Image, InputSpec, MAX_IMAGE_SIDE, PixelFormat};

const MAX_PIXELS: usize = 1 << 27;
/// A JPEG is read whole, and a Motion JPEG video starts like one.
const MAX_FILE_BYTES: u64 = 1 << 30;

pub fn decode(path: &Path) -> Result<RgbImage> {
    let file = std::fs::File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_FILE_BYTES, "it is past the limit of {MAX_FILE_BYTES} bytes for a picture");
    let reader = ImageReader::new(std::io::BufReader::new(file)).with_guessed_format()?;
    let (mut image, orientation) = match reader.format().filter(ImageFormat::reading_enabled) {
        None => bail!("not a JPEG, PNG, BMP or WebP image"),
        Some(ImageFormat::Jpeg) => jpeg::decode(reader.into_inner())?,
        Some(_) => {
            let mut decoder = reader.into_decoder().map_err(explain)?;
            let (width, height) = decoder.dimensions();
            check_size(width as usize, height as usize)?;
            let orientation = decoder.orientation().map_err(explain)?;
            (DynamicImage::from_decoder(decoder).map_err(explain)?, orientation)
        }
    };
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

fn explain(error: ImageError) -> anyhow::Error {
    match error {
        ImageError::IoError(cause) if cause.kind() == ErrorKind::UnexpectedEof => anyhow!("the image is cut short"),
        other => other.into(),
    }
}

pub fn check_size(width: usize, height: usize) -> Result<()> {
    ensure!(
        width.max(height) <= MAX_IMAGE_SIDE && width * height <= MAX_PIXELS,
        "{width}x{height} is past the limit of {MAX_IMAGE_SIDE} pixels a side and {MAX_PIXELS} in all"
    );
    Ok(())
}

/// Decodes a picture, and resizes it at once if it is large, so that a queue of them stays small.
pub fn decode_for(input: &InputSpec, path: &Path) -> Result<RgbImage> {
    let image = decode(path)?;
    let crop = as_crop(&image)?;
    if image.pixels().len() <= 2 * input.width * input.height {
        return Ok(image);
    }
    RgbImage::from_raw(input.width as u32, input.height as u32, input.resized(&crop)).context("resizing failed")
}

pub fn as_crop(image: &RgbImage) -> reid_engine::Result<Crop<'_>> {
    as_image(image).map(Crop::whole)
}

pub fn as_image(image: &RgbImage) -> reid_engine::Result<Image<'_>> {
    Image::new(image, image.width() as usize, image.height() as usize, PixelFormat::Rgb)
}
