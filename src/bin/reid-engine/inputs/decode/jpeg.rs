//! JPEG has its own path, because `image` would fill the rest of a cut-off file with grey, and that would be embedded in
//! silence.

use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::check_size;

const START_OF_SCAN: [u8; 2] = [0xFF, 0xDA];
const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
/// The decoder pads with zeros itself, and no Huffman code is all ones.
const EIGHT_ONES: [u8; 2] = [0xFF, 0x00];
const BLOCK_COEFFICIENTS: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("the JPEG is cut short")]
struct CutShort;

pub fn decode(mut file: impl Read) -> Result<(DynamicImage, Orientation)> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    match decode_bytes(&bytes, false) {
        Err(error) if error.is::<CutShort>() => decode_without_end(&bytes).ok_or(error),
        decoded => decoded,
    }
}

/// Some cameras leave out the end marker. If nothing else is missing, it makes no difference what comes before one.
fn decode_without_end(bytes: &[u8]) -> Option<(DynamicImage, Orientation)> {
    let ended_after = |filler: &[u8]| decode_bytes(&[bytes, filler, &END_OF_IMAGE].concat(), true).ok();
    ended_after(&[]).filter(|decoded| Some(decoded) == ended_after(&EIGHT_ONES.repeat(8)).as_ref())
}

fn decode_bytes(bytes: &[u8], is_strict: bool) -> Result<(DynamicImage, Orientation)> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(is_strict));
    decoder.set_incremental_mode(true);
    let explain = |error: DecodeErrors| match error.is_recoverable_eof() {
        true => CutShort.into(),
        false => anyhow!("the JPEG is damaged: {}", error.to_string().trim()),
    };
    decoder.decode_headers().map_err(explain)?;
    let info = decoder.info().context("the JPEG has no size")?;
    check_size(info.width.into(), info.height.into())?;
    if is_strict && decoder.buffers_all_coefficients() == Some(true) {
        let first_scan_data = decoder.inner_reader().position().map_err(|_| CutShort)? as usize;
        let needed = usize::from(info.components) * BLOCK_COEFFICIENTS;
        ensure!(finished_coefficients(bytes, first_scan_data) >= needed, CutShort);
    }
    let pixels = decoder.decode().map_err(explain)?;
    let image = RgbImage::from_raw(info.width.into(), info.height.into(), pixels)
        .context("the JPEG's colours are not supported")?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok((image.into(), orientation.unwrap_or(Orientation::NoTransforms)))
}

/// How many of the components' coefficients have their last bit in some scan. A progressive JPEG that is cut between two
/// scans is valid, but blurred.
fn finished_coefficients(bytes: &[u8], first_scan_data: usize) -> usize {
    // A scan before the picture's first is a thumbnail's.
    let first_scan = bytes[..first_scan_data].windows(2).rposition(|marker| marker == START_OF_SCAN).unwrap_or(0);
    let finished_by = |scan: usize| {
        // After the marker and a length: the number of components, two bytes for each, a band and its bits.
        let components = usize::from(*bytes.get(scan + 4)?);
        let &[first, last, bits] = bytes.get(scan + 5 + 2 * components..)?.first_chunk()?;
        (bits & 0x0F == 0).then(|| components * (first..=last).len())
    };
    (first_scan..bytes.len()).filter(|&at| bytes[at..].starts_with(&START_OF_SCAN)).filter_map(finished_by).sum()
}
