//! `reid-engine forget purge`

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use maud::html;
use reid_engine::internal::AtomicFile;
use reid_engine::{Found, Policy, Removal};

use super::naming;
use crate::commands::archive::{self, Listed, found_in, place_and_time};
use crate::commands::settings::unchosen_threshold;
use crate::interrupt;
use crate::outcome::Outcome;
use crate::outputs::html::{MOST_PICTURES, document, recognise};
use crate::outputs::overwrite::Overwrite;
use crate::outputs::pictures::{self, Pictures, short_name};
use crate::terminal::{Printout, note};

/// Spread evenly over a track.
const PICTURES_PER_TRACK: usize = 12;

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    policy: PathBuf,
    /// The gallery, or a folder of them, which is rewritten
    gallery: PathBuf,
    /// Only this person's rows [default: everyone's in the policy]
    name: Option<String>,
    /// Say how many rows would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run, write one self-contained page that shows what would go
    #[arg(long, value_name = "FILE", requires = "dry_run")]
    html: Option<PathBuf>,
    /// Draw rows even from files that are newer than the gallery, as copies can be
    #[arg(long, requires = "html")]
    draw_newer: bool,
    /// Purge even if the threshold was neither calibrated nor chosen
    #[arg(long)]
    force: bool,
    /// Print the counts and each row that went as JSON, so that the footage can be erased too
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Outcomes<'a> {
    dropped: usize,
    rows: usize,
    removed: Vec<Listed<'a>>,
}

pub fn run(
    Arguments { policy: path, gallery, name, dry_run, html, draw_newer, force, json }: &Arguments,
) -> Result<Outcome> {
    let (policy, archive) = (Policy::load(path)?, archive::open(gallery)?);
    html.iter().try_for_each(|page| Overwrite::never_forced().check(page, [path, gallery], recognise).map(drop))?;
    let page = html.as_ref().map(AtomicFile::create).transpose()?;
    let danger = unchosen_threshold(path, &policy);
    let (is_refused, mut removed) = (danger.is_some() && !force, Vec::new());
    let purged = archive.remove(Removal::People(&policy, name.as_deref()), *dry_run || is_refused, |file, row| {
        if *json || html.is_some() {
            removed.push(found_in(file, row));
            removed.last_mut().into_iter().for_each(|found| found.track = row.track());
        }
    });
    let purged = purged.map_err(naming(path))?;
    let (failed, purge) = (archive::report(&purged.failures), purged.result);
    let rows = format!("{} of {} rows from {}", purge.dropped, purge.rows, gallery.display());
    match danger {
        Some(danger) if is_refused && !dry_run => bail!("{danger}; or give --force to drop {rows} all the same"),
        Some(danger) => note(format!("warning: {danger}")),
        None => {}
    }
    note(format!("{} {rows}", if *dry_run { "would drop" } else { "dropped" }));
    page.map(|page| write_page(page, &rows, &mut removed, *draw_newer)).transpose()?;
    if *json {
        let removed = removed.iter().map(|row| Listed::new(row, gallery)).collect();
        let line = serde_json::to_string(&Outcomes { dropped: purge.dropped, rows: purge.rows, removed })?;
        Printout::after(html.as_deref().or(Some(gallery.as_path()).filter(|_| !dry_run)), || {
            writeln!(std::io::stdout(), "{line}")
        })?;
    }
    Ok(Outcome::with_failures(failed))
}

/// What a section of the page is of.
fn group_of(row: &Found) -> (Option<&Path>, Option<&str>, Option<i64>) {
    (row.gallery.as_deref(), row.camera.as_deref(), row.track)
}

fn write_page(mut file: AtomicFile, summary: &str, rows: &mut [Found], draws_newer: bool) -> Result<()> {
    rows.sort_by(|a, b| group_of(a).cmp(&group_of(b)));
    let (groups, mut room) = (Vec::from_iter(rows.chunk_by(|a, b| group_of(a) == group_of(b))), MOST_PICTURES);
    let sample = |rows: &&'_ [Found]| {
        let most = if rows[0].track.is_some() { PICTURES_PER_TRACK } else { rows.len() };
        let chosen: Vec<_> = (0..rows.len()).step_by(rows.len().div_ceil(most)).take(room).collect();
        room -= chosen.len();
        chosen
    };
    let shown: Vec<_> = groups.iter().map(sample).collect();
    let drawn = groups.iter().zip(&shown).flat_map(|(rows, chosen)| chosen.iter().map(|&row| &rows[row]));
    let pictures = Pictures::of_rows(drawn, draws_newer);
    let body = html! {
        p { "A purge would drop " (summary) ". Check that these all show someone who is to be forgotten." }
        @for (rows, chosen) in groups.iter().zip(&shown) {
            section {
                h2 {
                    @match rows[0].track { Some(track) => { "Track " (track) }, None => "In no track" }
                    " · " (rows.len()) " rows · "
                    @for part in place_and_time(&rows[0]) { (part) " · " }
                    code { (rows[0].gallery.as_deref().unwrap_or("".as_ref()).display()) }
                }
                .matches {
                    @for Found { source, .. } in chosen.iter().map(|&row| &rows[row]) {
                        figure title=(source) { (pictures.markup(source)) figcaption { (short_name(source)) } }
                    }
                }
            }
        }
    };
    let path = file.destination().display().to_string();
    file.write_all(document("What a purge would drop", pictures::STYLE, body).as_bytes()).context(path.clone())?;
    interrupt::all_or_nothing(|| file.commit())?;
    Pictures::report(&path, &[&pictures]);
    Ok(())
}
