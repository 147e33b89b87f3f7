//! `reid-engine forget calibrate`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use reid_engine::{Archive, Gallery, Model, Policy, SiteSample};
use serde_json::json;

use super::{SOUND_RECALL, naming, report, share, warn_of_low_recall};
use crate::commands::archive;
use crate::commands::settings::{DomainChoice, Settings};
use crate::inputs::boxes::{BoxFlags, Boxes};
use crate::outcome::Outcome;
use crate::pipeline::{self, embed_boxes};
use crate::record::{Embedded, Origin};
use crate::terminal::{Printout, print_fields, print_json};

/// The normal quantile of a one-sided bound that holds 19 times in 20.
const CONFIDENCE: f64 = 1.645;

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    policy: PathBuf,
    /// Galleries and folders of them, or with --boxes one video, in which the policy's people may appear; or crops of others
    #[arg(required_unless_present = "threshold", value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The video's boxes
    #[arg(long, value_name = "FILE")]
    boxes: Option<PathBuf>,
    /// The crops may show the policy's people too
    #[arg(long, conflicts_with = "boxes")]
    unlabelled: bool,
    /// The share of other people's crops that may be taken for someone in the policy
    #[arg(long, value_name = "RATE", default_value = "0.01")]
    false_route_rate: f64,
    /// Set everyone's threshold to this, in place of measuring one
    #[arg(long, value_name = "T", allow_negative_numbers = true, conflicts_with_all = ["inputs", "json"])]
    threshold: Option<f32>,
    /// Refuse a threshold that lowers the share of someone's own pictures that is recognised to less than this [default: 0.5]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    min_recall: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    domain: DomainChoice,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    box_flags: BoxFlags,
}

enum Evidence {
    Others(Vec<Vec<f32>>),
    Site(SiteSample),
}

fn holds_galleries(path: &Path) -> bool {
    Archive::open(path).is_ok_and(|archive| archive.files().iter().any(|file| Gallery::count_rows(file).is_ok()))
}

impl Arguments {
    /// Says too how many inputs failed.
    fn gather(&self, policy: &Policy) -> Result<(Evidence, usize)> {
        let (mut site, mut failed) = (SiteSample::default(), 0);
        if self.boxes.is_none() && self.inputs.iter().all(|input| holds_galleries(input)) {
            for input in &self.inputs {
                let add = |path: &Path| {
                    if site.is_full() { Ok(()) } else { Gallery::open(path).map(|gallery| site.add(&gallery)) }
                };
                failed += archive::report(&archive::open(input)?.each_file(add)?.failures);
            }
            return Ok((Evidence::Site(site), failed));
        }
        let model = &self.settings.load_model()?;
        policy.check_model(model).map_err(naming(&self.policy))?;
        let (gallery, failed) = self.embed(model)?;
        if self.boxes.is_none() && !self.unlabelled {
            return Ok((Evidence::Others(gallery.iter().map(|(_, row)| row.to_vec()).collect()), failed));
        }
        site.add(&gallery);
        Ok((Evidence::Site(site), failed))
    }

    fn embed(&self, model: &Model) -> Result<(Gallery, usize)> {
        ensure!(self.boxes.is_none() || self.inputs.len() == 1, "--boxes goes with one video or one folder of frames");
        let boxes = self.boxes.as_deref().map(|path| Boxes::read(path, &self.box_flags)).transpose()?;
        // A site's rows are compared as a gallery would hold them.
        let as_stored =
            Some(Policy::new(model)).filter(|_| model.has_adapters() && (boxes.is_some() || self.unlabelled));
        let (mut engine, mut gallery) = (self.settings.start(model, as_stored.as_ref())?, Gallery::new(model));
        let mut add = |origin: Origin, result: &Embedded| {
            Ok(result.row().map_or(Ok(true), |row| gallery.add(&origin.label(), row)).map(drop)?)
        };
        let failed = match boxes.map(|boxes| boxes.sampled().by_frame().first(SiteSample::MOST_ROWS)) {
            Some(boxes) => {
                let (tally, is_damaged) = embed_boxes(
                    &boxes,
                    &mut engine,
                    boxes.footage(&self.inputs[0])?,
                    self.domain.name(),
                    None,
                    None,
                    &mut add,
                )?;
                tally.failed + usize::from(is_damaged)
            }
            None => {
                pipeline::embed_all(&mut engine, &self.inputs, self.domain.name(), |source, result| {
                    add(Origin::whole(source), &result)
                })?
                .failed
            }
        };
        Ok((gallery, failed))
    }
}

/// The highest share that `count` of `total` leaves likely, by Wilson's bound.
fn at_most(count: usize, total: usize) -> f64 {
    let (count, total, square) = (count as f64, total as f64, CONFIDENCE * CONFIDENCE);
    let spread = CONFIDENCE * (count * (total - count) / total.max(1.0) + square / 4.0).sqrt();
    ((count + square / 2.0 + spread) / (total + square)).min(1.0)
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let (path, rate) = (&arguments.policy, arguments.false_route_rate);
    let old = Policy::load(path)?;
    // Refusing the first threshold would leave everyone in the policy matchable.
    let least_recall = arguments.min_recall.unwrap_or(if old.threshold().is_some() { SOUND_RECALL } else { 0.0 });
    if let Some(threshold) = arguments.threshold {
        let (policy, ()) =
            Policy::edit(path, None, least_recall, |policy| policy.set_threshold(threshold)).map_err(naming(path))?;
        report(path, &policy);
        return Ok(Outcome::Complete);
    }
    let (evidence, failed) = arguments.gather(&old)?;
    let choose = |policy: &mut Policy| match &evidence {
        Evidence::Others(rows) => policy.calibrate(rows, rate).map(|false_routes| (false_routes, rows.len(), None)),
        Evidence::Site(site) => {
            policy.calibrate_on(site, rate).map(|found| (found.false_routes, found.others, Some(found)))
        }
    };
    let (policy, (false_routes, others, site)) =
        Policy::edit(path, None, least_recall, choose).map_err(naming(path))?;

    let people = policy.people();
    warn_of_low_recall(&people);
    let measured: Vec<_> = people.iter().filter_map(|person| Some((person.images, person.recall?))).collect();
    let enrolled: usize = measured.iter().map(|person| person.0).sum();
    let misses: usize =
        measured.iter().map(|&(images, recall)| (images as f64 * (1.0 - recall)).round() as usize).sum();
    let (threshold, most_missed) = (policy.threshold().unwrap_or_default(), at_most(misses, enrolled));
    Printout::after(Some(path), || {
        if arguments.json {
            return print_json(&json!({
                "threshold": threshold, "false_routes": false_routes, "retained_images": others,
                "misses": misses, "enrolled_images": enrolled, "miss_rate_at_most": most_missed,
                "site_rows": site.map(|site| site.rows), "site_rows_matched": site.map(|site| site.matched),
            }));
        }
        let mut fields = vec![
            ("Threshold", format!("{threshold:.4}")),
            ("False routes", format!("{false_routes} of {others} retained pictures")),
            ("Misses", format!("{misses} of {enrolled} enrolled pictures, each held out from its own prototype")),
            (
                "",
                format!("So few show only that at most {:.0}% of pictures like them are missed.", 100.0 * most_missed),
            ),
            ("", "Other cameras, days and clothes are missed more often.".into()),
        ];
        fields.extend(site.map(|site| ("Matched", format!("{} of the site's {} rows", site.matched, site.rows))));
        print_fields(&fields)
    })?;
    Ok(Outcome::with_failures(failed))
}
