//! Thumbnails of sources, for pages.

use std::collections::{BTreeSet, HashMap};

use maud::{Markup, html};
use reid_engine::source::Place;
use reid_engine::{FileStamp, Found};

use crate::inputs::sources::{for_each_crop, locate};
use crate::outputs::html::thumbnail;
use crate::terminal::note;

/// The style of a page of pictures.
pub const STYLE: &str = include_str!("pictures.css");

pub struct Pictures<'a> {
    thumbnails: HashMap<&'a str, String>,
    /// The sources whose files may no longer show what was embedded.
    changed: BTreeSet<&'a str>,
    unreadable: usize,
}

/// Whether a row's file is there, but may no longer show what was embedded.
pub fn has_changed(row: &Found) -> bool {
    let now = locate(&row.source).and_then(|(path, _)| FileStamp::of(&path));
    now.is_some_and(|now| now.has_changed(row.file, row.embedded_before))
}

/// What a page writes under a source's picture.
pub fn short_name(source: &str) -> String {
    match Place::from_label(source) {
        Some((_, Place { frame, id: -1, .. })) => format!("frame {frame}"),
        Some((_, Place { frame, id, .. })) => format!("frame {frame}, id\u{a0}{id}"),
        None => source.rsplit('/').next().unwrap_or(source).into(),
    }
}

impl<'a> Pictures<'a> {
    pub fn read(sources: impl IntoIterator<Item = &'a str>) -> Self {
        let (sources, mut thumbnails) = (Vec::from_iter(BTreeSet::from_iter(sources)), HashMap::new());
        let _ = for_each_crop(&sources, None, |index, crop| {
            thumbnails.extend(crop.ok().and_then(|crop| Some((sources[index], thumbnail(&crop)?))));
            Ok(())
        });
        Self { unreadable: sources.len() - thumbnails.len(), thumbnails, changed: BTreeSet::new() }
    }

    /// Rows whose files have changed are not drawn, unless `draws_changed`.
    pub fn of_rows(rows: impl Iterator<Item = &'a Found> + Clone, draws_changed: bool) -> Self {
        let changed: BTreeSet<_> =
            rows.clone().filter(|row| !draws_changed && has_changed(row)).map(|row| &*row.source).collect();
        Self {
            changed: changed.clone(),
            ..Self::read(rows.map(|row| &*row.source).filter(|source| !changed.contains(source)))
        }
    }

    pub fn markup(&self, source: &str) -> Markup {
        html! {
            @match self.thumbnails.get(source) {
                Some(address) => img src=(address) alt=(source);,
                None if self.changed.contains(source) => .missing { "file is newer than the gallery" },
                None => .missing { "no picture" },
            }
        }
    }

    /// Says that a page was written, and what it lacks.
    pub fn report(page: &str, all: &[&Self]) {
        let changed: Vec<_> = all.iter().flat_map(|pictures| &pictures.changed).collect();
        if let Some(first) = changed.first() {
            note(format!(
                "warning: {} matches are not drawn, because their files are newer than the gallery and may show \
                 something else now. The first is {first}. Embed them again, or give --draw-newer if they are copies",
                changed.len()
            ));
        }
        note(match all.iter().map(|pictures| pictures.unreadable).sum() {
            0usize => format!("wrote {page}"),
            missing => format!("wrote {page} without {missing} pictures, which cannot be read from this folder"),
        });
    }
}
