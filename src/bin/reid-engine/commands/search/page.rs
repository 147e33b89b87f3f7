//! One self-contained page, with each query beside its matches.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use maud::{Markup, html};
use reid_engine::Found;
use reid_engine::internal::AtomicFile;

use crate::commands::archive::place_and_time;
use crate::interrupt;
use crate::outputs::html::document;
use crate::outputs::pictures::{self, Pictures, short_name};
use crate::record::Embedded;

pub struct Page {
    file: AtomicFile,
    /// Whether matches are drawn from files that have changed since they were embedded.
    draws_changed: bool,
    /// Each query, with its matches or why it has none.
    results: Vec<(String, Result<Vec<Found>, String>)>,
}

impl Page {
    pub fn create(path: &Path, draws_changed: bool) -> Result<Self> {
        Ok(Self { file: AtomicFile::create(path)?, draws_changed, results: Vec::new() })
    }

    pub fn add(&mut self, query: &str, embedded: &Embedded, matches: Option<Vec<Found>>) {
        let why_none =
            || embedded.error().map_or("Suppressed by the forget policy.".into(), |cause| format!("Failed: {cause}."));
        self.results.push((query.into(), matches.ok_or_else(why_none)));
    }

    pub fn write(mut self, gallery: &Path) -> Result<()> {
        let answered =
            self.results.iter().filter_map(|(query, matches)| Some((query.as_str(), matches.as_ref().ok()?)));
        let queries = Pictures::read(answered.clone().map(|(query, _)| query));
        let found = Pictures::of_rows(answered.flat_map(|(_, matches)| matches), self.draws_changed);
        let path = self.file.destination().display().to_string();
        let body = html! {
            p { "Each query is followed by its best matches, with their rank and cosine similarity." }
            @for (query, matches) in &self.results { (result(query, matches, &queries, &found)) }
        };
        let page = document(&format!("Matches in {}", gallery.display()), pictures::STYLE, body);
        self.file.write_all(page.as_bytes()).context(path.clone())?;
        interrupt::all_or_nothing(|| self.file.commit())?;
        Pictures::report(&path, &[&queries, &found]);
        Ok(())
    }
}

fn result(query: &str, matches: &Result<Vec<Found>, String>, queries: &Pictures, pictures: &Pictures) -> Markup {
    html! {
        section {
            h2 { code { (query) } }
            @match matches {
                Err(why_none) => p { (why_none) },
                Ok(matches) => .result {
                    figure.query { (queries.markup(query)) figcaption { b { "query" } } }
                    .matches {
                        @if matches.is_empty() { p { "There are no matches." } }
                        @for (found, rank) in matches.iter().zip(1..) {
                            figure title=(found.source) {
                                (pictures.markup(&found.source))
                                figcaption {
                                    b { (format!("{rank} · {:.3}", found.similarity)) }
                                    @for part in place_and_time(found) { (part) br; }
                                    (short_name(&found.source))
                                }
                            }
                        }
                    }
                },
            }
        }
    }
}
