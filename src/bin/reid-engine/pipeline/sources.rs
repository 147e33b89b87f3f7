//! Embeds the pictures and boxes that sources name.

use std::collections::BTreeMap;

use anyhow::Result;
use image::RgbImage;
use reid_engine::{Crop, Engine};

use super::call_len;
use crate::inputs::decode::as_crop;
use crate::inputs::sources::for_each_crop;
use crate::record::Embedded;

/// A result for each source, in order. `domain_of` takes a source's index.
pub fn embed_sources<'a>(
    engine: &mut Engine,
    sources: &[&str],
    domain_of: impl Fn(usize) -> Option<&'a str>,
) -> Result<Vec<Embedded>> {
    let (spec, call_len) = (engine.model().input().clone(), call_len(engine));
    let (mut results, mut waiting) = (BTreeMap::new(), Vec::new());
    let mut embed = |waiting: Vec<(usize, RgbImage)>, results: &mut BTreeMap<_, _>| {
        let crop = |(index, image)| as_crop(image).map(|crop| domain_of(index).into_iter().fold(crop, Crop::in_domain));
        let crops = waiting.iter().map(|(index, image)| (*index, image)).map(crop).collect::<Result<Vec<_>, _>>()?;
        results.extend(waiting.iter().map(|(index, _)| *index).zip(Embedded::all(&engine.embed(&crops)?)));
        anyhow::Ok(())
    };
    for_each_crop(sources, Some(&spec), |index, crop| {
        match crop {
            Ok(crop) => waiting.push((index, crop)),
            Err(cause) => drop(results.insert(index, Embedded::Failed(format!("{cause:#}")))),
        }
        if waiting.len() == call_len { embed(std::mem::take(&mut waiting), &mut results) } else { Ok(()) }
    })?;
    embed(waiting, &mut results)?;
    Ok(results.into_values().collect())
}
