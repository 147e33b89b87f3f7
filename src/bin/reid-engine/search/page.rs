//! One self-contained page, with each query beside its matches.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use maud::{Markup, html};
use reid_engine::{AtomicFile, Match};

use crate::boxes::Place;
use crate::html::document;
use crate::pictures::Pictures;
use crate::pipeline::Embedded;
use crate::terminal::note;
use crate::{interrupt, source_name};

pub struct Page<'a> {
    file: AtomicFile,
    /// Matches are not drawn from files that changed after this.
    embedded_before: Option<SystemTime>,
    /// Each query, with its matches or why it has none.
    results: Vec<(String, Result<Vec<Match<'a>>, String>)>,
}

impl<'a> Page<'a> {
    pub fn create(path: &Path, embedded_before: Option<SystemTime>) -> Result<Self> {
        Ok(Self { file: AtomicFile::create(path)?, embedded_before, results: Vec::new() })
    }

    pub fn add(&mut self, query: &str, embedded: &Embedded, matches: Option<Vec<Match<'a>>>) {
        let why_none =
            || embedded.error().map_or("Suppressed by the forget policy.".into(), |cause| format!("Failed: {cause}."));
        self.results.push((query.into(), matches.ok_or_else(why_none)));
    }

    pub fn write(mut self, gallery: &Path) -> Result<()> {
        let (mut queries, mut found) = (BTreeSet::new(), BTreeSet::new());
        for (query, matches) in &self.results {
            if let Ok(matches) = matches {
                queries.insert(query.as_str());
                found.extend(matches.iter().map(|found| found.source));
            }
        }
        let (queries, found) = (Pictures::read(&queries, None), Pictures::read(&found, self.embedded_before));
        let path = self.file.destination().display().to_string();
        let body = html! {
            p { "Each query is followed by its best matches, with their rank and cosine similarity." }
            @for (query, matches) in &self.results { (result(query, matches, &queries, &found)) }
        };
        let page = document(&format!("Matches in {}", gallery.display()), include_str!("page.css"), body);
        self.file.write_all(page.as_bytes()).context(path.clone())?;
        interrupt::all_or_nothing(|| self.file.commit())?;
        if let Some(first) = found.changed.first() {
            note(format!(
                "warning: {} matches are not drawn, because their files are newer than the gallery and may show \
                 something else now. The first is {first}. Embed them again, or give --draw-newer if they are copies",
                found.changed.len()
            ));
        }
        note(match queries.unreadable + found.unreadable {
            0 => format!("wrote {path}"),
            missing => format!("wrote {path} without {missing} pictures, which cannot be read from this folder"),
        });
        Ok(())
    }
}

fn result(query: &str, matches: &Result<Vec<Match>, String>, queries: &Pictures, pictures: &Pictures) -> Markup {
    html! {
        section {
            h2 { code { (query) } }
            @match matches {
                Err(why_none) => p { (why_none) },
                Ok(matches) => .result {
                    figure.query { (queries.markup(query)) figcaption { b { "query" } } }
                    .matches {
                        @if matches.is_empty() { p { "The gallery is empty." } }
                        @for (found, rank) in matches.iter().zip(1..) {
                            figure title=(found.source) {
                                (pictures.markup(found.source))
                                figcaption { b { (format!("{rank} · {:.3}", found.similarity)) } (short_name(found.source)) }
                            }
                        }
                    }
                },
            }
        }
    }
}

fn short_name(source: &str) -> String {
    match Place::from_label(source) {
        Some((_, Place { frame, id: -1, .. })) => format!("frame {frame}"),
        Some((_, Place { frame, id, .. })) => format!("frame {frame}, id\u{a0}{id}"),
        None => {
            source_name::to_path(source).file_name().map_or(source.into(), |name| source_name::of(name.as_ref()).into())
        }
    }
}
