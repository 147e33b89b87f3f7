//! `reid-engine forget migrate`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reid_engine::{Error, Policy};

use super::add::likeness;
use super::{kept, naming, report, warn_of_low_recall};
use crate::commands::settings::Settings;
use crate::outcome::AfterWriting;

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    policy: PathBuf,
    /// The policy to make for another model. The old one is still needed to purge the old model's galleries
    #[arg(short, long, value_name = "POLICY")]
    output: Option<PathBuf>,
    /// The new threshold [default: the old one for the same model, or else the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    threshold: Option<f32>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(Arguments { policy: path, output, threshold, settings }: &Arguments) -> Result<()> {
    let (old, model) = (Policy::load(path)?, &settings.load_model()?);
    let (is_same_model, people) = (old.check_model(model).is_ok(), old.people());
    let output = output.as_ref().filter(|output| !same_file::is_same_file(output, path).unwrap_or(false));
    ensure!(
        is_same_model || output.is_some(),
        "{}: it is for another model, so give -o for the new policy",
        path.display()
    );
    ensure!(
        output.is_none_or(|output| !output.exists()),
        "{}: it exists, so it is not replaced",
        output.unwrap_or(path).display()
    );
    let enrolments: Vec<_> = people.iter().map(|person| kept::enrolments(path, &person.name)).collect();
    // A policy that left someone out would look whole.
    let lacking = people.iter().zip(&enrolments).filter(|(_, kept)| kept.is_empty()).map(|(person, _)| &person.name);
    let lacking: Vec<_> = lacking.collect();
    ensure!(
        lacking.is_empty(),
        "{}: no pictures were kept of {lacking:?}; add them again with --keep-pictures",
        path.display()
    );

    let (device, mut new) = (settings.start(model, None)?.device(), Policy::new(model));
    // Those with the lowest thresholds come first, and so keep them.
    let mut order = Vec::from_iter(people.iter().zip(&enrolments));
    order.sort_by(|a, b| a.0.threshold.unwrap_or_default().total_cmp(&b.0.threshold.unwrap_or_default()));
    for (person, enrolments) in &order {
        let own = person.threshold.filter(|_| is_same_model && old.is_threshold_chosen());
        new.settle_threshold(model, &person.name, threshold.or(own))?;
        for files in *enrolments {
            let likeness = likeness(settings, device, model, &kept::read(files)?, None)?;
            new.enrol(&person.name, &likeness, person.trained && is_same_model).map_err(naming(path))?;
        }
        let pictures: usize = enrolments.iter().map(Vec::len).sum();
        if pictures < person.images {
            crate::terminal::note(format!(
                "warning: only {pictures} of the {} pictures of {:?} were kept",
                person.images, person.name
            ));
        }
    }
    let destination = output.unwrap_or(path);
    let replace = |policy: &mut Policy| {
        if Policy::load(path)?.fingerprint() != old.fingerprint() {
            return Err(Error::Policy("it changed meanwhile; run this again".into()));
        }
        new.succeed(policy);
        Ok(())
    };
    let (policy, ()) = Policy::edit(destination, Some(model), 0.0, replace).map_err(naming(path))?;
    for (person, enrolments) in order.iter().filter(|_| output.is_some()) {
        let copy = |files: &Vec<PathBuf>| kept::keep(destination, &person.name, &kept::read(files)?);
        enrolments.iter().try_for_each(copy).context(AfterWriting(destination.clone()))?;
    }
    report(destination, &policy);
    warn_of_low_recall(&policy.people());
    Ok(())
}
