//! `reid-engine forget`

mod add;
mod calibrate;
mod kept;
mod migrate;
mod purge;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use reid_engine::{Error, Person, Policy};
use serde_json::json;

use crate::outcome::Outcome;
use crate::terminal::{note, print_json, printable};

/// Less recall than this is warned of, or refused if it is someone else's that a change would lower.
const SOUND_RECALL: f64 = 0.5;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Enrol a person from pictures, a box in a frame or a track in a gallery; the policy is made if it does not exist
    Add(add::Arguments),
    /// Let a person be matched again, and delete their kept pictures
    Remove {
        /// The policy file
        policy: PathBuf,
        /// Whom to remove
        name: String,
    },
    /// Print who is in a policy, and how well each is recognised
    List {
        /// The policy file
        policy: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Choose the threshold from your site's galleries or footage, or from pictures of other people
    Calibrate(calibrate::Arguments),
    /// Drop forgotten people's rows from a gallery, or a folder of them
    Purge(purge::Arguments),
    /// Enrol everyone again from their kept pictures, for a new model or one that has gained a domain
    Migrate(migrate::Arguments),
    /// Make a policy that has one mean for each person match every picture, and decide for whole tracks
    Upgrade {
        /// The policy file
        policy: PathBuf,
    },
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a number from 0 to 1")
}

/// The library's refusals do not know the file's name.
fn naming(policy: &Path) -> impl Fn(Error) -> anyhow::Error {
    move |error| match error {
        Error::Policy(cause) => anyhow::anyhow!("{}: {cause}", policy.display()),
        other => other.into(),
    }
}

pub fn run(command: &Command) -> Result<Outcome> {
    let edit = |path: &Path, change: &dyn Fn(&mut Policy) -> reid_engine::Result<()>| {
        Policy::edit(path, None, 0.0, change).map(|(changed, ())| report(path, &changed)).map_err(naming(path))
    };
    match command {
        Command::Add(arguments) => add::run(arguments)?,
        Command::Calibrate(arguments) => return calibrate::run(arguments),
        Command::Remove { policy, name } => edit(policy, &|policy| policy.remove(name))?,
        Command::List { policy, json } => list(&Policy::load(policy)?, *json)?,
        Command::Purge(arguments) => return purge::run(arguments),
        Command::Migrate(arguments) => migrate::run(arguments)?,
        Command::Upgrade { policy } => {
            edit(policy, &|policy| {
                policy.match_every_picture();
                Ok(())
            })?;
            note("it now catches more of other people too, so run `forget calibrate` again");
        }
    }
    Ok(Outcome::Complete)
}

fn report(path: &Path, policy: &Policy) {
    let people = policy.people();
    let threshold = match policy.threshold() {
        Some(threshold) if policy.is_threshold_chosen() => format!(", with a threshold of {threshold:.4}"),
        Some(threshold) => format!(", with a threshold of {threshold:.4} until `forget calibrate` finds a better one"),
        None if people.is_empty() => String::new(),
        None => ", and cannot be used until `forget calibrate` or --threshold gives it a threshold".into(),
    };
    let lower = match people.iter().filter(|person| person.threshold != policy.threshold()).count() {
        0 => String::new(),
        count => format!("; {count} of them keep a lower one, which `forget calibrate` would replace"),
    };
    let noun = if people.len() == 1 { "person" } else { "people" };
    note(format!("{} now forgets {} {noun}{threshold}{lower}", path.display(), people.len()));
}

fn warn_of_low_recall<'a>(people: impl IntoIterator<Item = &'a Person>) {
    for Person { name, recall, .. } in people {
        if let Some(recall) = recall.filter(|&recall| recall < SOUND_RECALL) {
            note(format!(
                "warning: only {:.0}% of the pictures of {name:?} would be recognised from the others, so many of their \
                 crops will be missed. It helps to add more pictures, from each camera and side; to check that all are of \
                 one person; or to choose a lower threshold",
                100.0 * recall
            ));
        }
    }
}

fn list(policy: &Policy, as_json: bool) -> io::Result<()> {
    if as_json {
        let (revision, threshold, one_mean) = (policy.revision(), policy.threshold(), policy.has_one_mean());
        return print_json(
            &json!({"revision": revision, "threshold": threshold, "one_mean": one_mean, "people": policy.people()}),
        );
    }
    let threshold = policy.threshold().map_or("none".into(), |threshold| format!("{threshold:.4}"));
    let mut out = io::stdout().lock();
    writeln!(out, "revision {}, threshold {threshold}\ntreatment   pictures  recall  name", policy.revision())?;
    for Person { name, trained, images, recall, threshold, .. } in policy.people() {
        let recall = recall.map_or("-".into(), |recall| format!("{:.0}%", 100.0 * recall));
        let own = threshold.filter(|&own| Some(own) != policy.threshold()).map(|own| format!(" (threshold {own:.4})"));
        let treatment = if trained { "adapter" } else { "suppressed" };
        writeln!(out, "{treatment:10}  {images:8}  {recall:>6}  {}{}", printable(&name), own.unwrap_or_default())?;
    }
    Ok(())
}
