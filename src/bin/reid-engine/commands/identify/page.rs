//! One self-contained page, with each person and their visits.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use maud::{Markup, html};
use reid_engine::internal::AtomicFile;

use super::recorded::{Entry, Recording};
use crate::interrupt;
use crate::outputs::html::{MOST_PICTURES, document};
use crate::outputs::pictures::{self, Pictures};

/// From its start, middle and end, so that a track that changed hands shows.
const PICTURES_PER_VISIT: usize = 3;
/// Someone with fewer boxes than this is often a detector's slip, and is listed last.
const GLIMPSE: usize = 10;

pub struct Page(AtomicFile);

struct Shown<'a> {
    camera: &'a str,
    entries: Vec<&'a Entry>,
    sources: Vec<String>,
}

impl Shown<'_> {
    fn ends(&self) -> [&Entry; 2] {
        [self.entries[0], self.entries[self.entries.len() - 1]]
    }

    fn choose_pictures(&mut self, count: usize) {
        let embedded: Vec<_> =
            self.entries.iter().filter_map(|entry| Some((entry.place, entry.source.as_ref()?))).collect();
        let count = count.min(embedded.len());
        let chosen = (0..count).map(|part| embedded[(2 * part + 1) * embedded.len() / (2 * count)]);
        self.sources = chosen.map(|(place, source)| place.label(source)).collect();
    }
}

fn visits_by_person(recordings: &[Recording]) -> BTreeMap<u64, Vec<Shown<'_>>> {
    let mut people = BTreeMap::<_, Vec<_>>::new();
    for Recording { name, entries, visits, .. } in recordings {
        let mut of_visits = vec![Vec::new(); visits.len()];
        entries.iter().for_each(|entry| entry.visit.into_iter().for_each(|visit| of_visits[visit].push(entry)));
        for (visit, entries) in visits.iter().zip(of_visits).filter(|(_, entries)| !entries.is_empty()) {
            if let Some(person) = visit.person {
                people.entry(person).or_default().push(Shown { camera: name, entries, sources: Vec::new() });
            }
        }
    }
    people.values_mut().for_each(|visits| visits.sort_by_key(|visit| visit.entries[0].time));
    people
}

impl Page {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self(AtomicFile::create(path)?))
    }

    pub fn write(mut self, recordings: &[Recording]) -> Result<()> {
        let mut people = visits_by_person(recordings);
        let visit_count = people.values().flatten().count();
        let each = (MOST_PICTURES / visit_count.max(1)).clamp(1, PICTURES_PER_VISIT);
        people.values_mut().flatten().take(MOST_PICTURES).for_each(|visit| visit.choose_pictures(each));
        let pictures = Pictures::read(people.values().flatten().flat_map(|visit| &visit.sources).map(String::as_str));

        let times = || people.values().flatten().flat_map(Shown::ends).map(|entry| entry.time);
        let whole = [times().min(), times().max()].map(|time| time.unwrap_or(SystemTime::UNIX_EPOCH));
        let is_glimpse = |visits: &[Shown]| visits.iter().map(|visit| visit.entries.len()).sum::<usize>() < GLIMPSE;
        let (glimpses, others): (Vec<_>, Vec<_>) = people.iter().partition(|(_, visits)| is_glimpse(visits));
        let body = html! {
            p {
                (counted(people.len(), "person", "people")) " in " (counted(visit_count, "visit", "visits")) ". "
                "A visit is one track, or the part of one that showed one person. The bar shows when in the footage."
            }
            @for (id, visits) in &others { (person(**id, visits, whole, &pictures)) }
            @if !glimpses.is_empty() {
                details open[others.is_empty()] {
                    summary { (counted(glimpses.len(), "person", "people")) " with fewer than " (GLIMPSE) " boxes" }
                    @for (id, visits) in &glimpses { (person(**id, visits, whole, &pictures)) }
                }
            }
        };
        let names: Vec<_> = recordings.iter().map(|recording| recording.name.as_str()).collect();
        let style = &[pictures::STYLE, include_str!("page.css")].concat();
        let path = self.0.destination().display().to_string();
        self.0
            .write_all(document(&format!("People in {}", names.join(", ")), style, body).as_bytes())
            .context(path.clone())?;
        interrupt::all_or_nothing(|| self.0.commit())?;
        Pictures::report(&path, &[&pictures]);
        Ok(())
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn person(id: u64, visits: &[Shown], [start, end]: [SystemTime; 2], pictures: &Pictures) -> Markup {
    let seconds = |time: SystemTime| time.duration_since(start).unwrap_or_default().as_secs_f64();
    let percent = |entry: &Entry| 100.0 * seconds(entry.time) / seconds(end).max(f64::MIN_POSITIVE);
    html! {
        section {
            h2 { "Person " (id) " · " (counted(visits.len(), "visit", "visits")) }
            .timeline {
                @for [first, last] in visits.iter().map(|visit| visit.ends().map(percent)) {
                    span style=(format!("left: {first:.2}%; width: {:.2}%", last - first)) {}
                }
            }
            .matches {
                @for visit in visits {
                    @let [first, last] = visit.ends().map(|entry| entry.place.frame);
                    figure.visit {
                        .views { @for source in &visit.sources { (pictures.markup(source)) } }
                        figcaption { b { (visit.camera) } "frames " (first) " to " (last) }
                    }
                }
            }
        }
    }
}
