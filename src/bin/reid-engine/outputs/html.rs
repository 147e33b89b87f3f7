//! Pages that carry their style and their pictures inside themselves.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use image::RgbImage;
use image::codecs::jpeg::JpegEncoder;
use image::imageops::{FilterType, resize};
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// Each takes about 4 kB, and a browser must open the page.
pub const MOST_PICTURES: usize = 20_000;
/// Every page's style sheet starts with this.
const STYLE_START: &str = "<style>:root { color-scheme: light dark;";
/// A title holds a path or two.
const LONGEST_HEAD: u64 = 1 << 16;

/// Fails unless one of our commands wrote the page.
pub fn recognise(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    File::open(path)?.take(LONGEST_HEAD).read_to_end(&mut start)?;
    let (found, ours) = (String::from_utf8_lossy(&start), document("", "", html! {}));
    let has_our_head = found.split("<title>").next() == ours.split("<title>").next();
    ensure!(has_our_head && found.contains(STYLE_START), "it is not a page that reid-engine wrote");
    Ok(())
}

pub fn document(title: &str, style: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(style)) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// A `data:` address of the picture, stretched to 64 by 128.
pub fn thumbnail(picture: &RgbImage) -> Option<String> {
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, 85).encode_image(&resize(picture, 64, 128, FilterType::Triangle)).ok()?;
    Some(format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(jpeg)))
}
