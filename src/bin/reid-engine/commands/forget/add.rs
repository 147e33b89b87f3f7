//! `reid-engine forget add`

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;
use reid_engine::{Enrolment, Error, Gallery, Likeness, Model, Person, Policy};

use super::{SOUND_RECALL, kept, naming, report, share, warn_of_low_recall};
use crate::commands::archive::{self, FilterFlags, found_in};
use crate::commands::settings::{DomainChoice, Settings};
use crate::inputs::decode::as_crop;
use crate::inputs::footage::is_picture;
use crate::inputs::sources::{BoxChoice, for_each_crop, locate};
use crate::outcome::AfterWriting;
use crate::outputs::pictures::has_changed;
use crate::terminal::note;
use crate::{pipeline, spelling};

/// Spread evenly over the track.
const MOST_OF_A_TRACK: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    policy: PathBuf,
    /// What to call the person. Adding a name again gives them more pictures, such as in other clothes
    name: String,
    /// Crops of that one person: files, folders of them, and sources as `search` prints them
    #[arg(required_unless_present = "gallery", value_name = "IMAGE")]
    images: Vec<PathBuf>,
    #[command(flatten)]
    area: BoxChoice,
    /// Take the person from a track in this gallery, or folder of them
    #[arg(long, value_name = "PATH", requires = "track", conflicts_with = "images")]
    gallery: Option<PathBuf>,
    /// That track's id. If several clips have it, --camera, --from and --to choose one
    #[arg(long, value_name = "ID", requires = "gallery")]
    track: Option<u32>,
    #[command(flatten)]
    filter: FilterFlags,
    /// Keep the pictures beside the policy, readable only by you, so that `forget migrate` can enrol them for a new model
    #[arg(long)]
    keep_pictures: bool,
    /// Fix the threshold. Others in the policy keep theirs if it was chosen and is lower [default: as it is, or the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    threshold: Option<f32>,
    /// Set the threshold by the paper's rule, to the highest cosine between two people. That can raise it for everyone
    #[arg(long, conflicts_with = "threshold")]
    paper_threshold: bool,
    /// Make a policy of the paper's kind, which matches one mean for each person and which the first release reads
    #[arg(long)]
    one_mean: bool,
    /// The model's forget adapter was trained on this person, so route them to it in place of suppressing them
    #[arg(long)]
    trained: bool,
    /// The name is meant as it is, though it looks like a file or like another person's
    #[arg(long)]
    exact_name: bool,
    /// Refuse the change if it leaves less than this share of someone's own pictures recognised [default: only warn]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    min_recall: Option<f64>,
    #[command(flatten)]
    domain: DomainChoice,
    #[command(flatten)]
    settings: Settings,
}

enum Subject {
    Pictures(Vec<RgbImage>),
    /// A track whose footage is gone.
    Rows(Vec<Vec<f32>>),
}

impl Arguments {
    /// With the name left out, the first picture would be taken for it, and would not be enrolled.
    fn check_name_is_no_input(&self) -> Result<()> {
        let name = Path::new(&self.name);
        let is_folder_of_pictures =
            name.is_dir() && self.name.contains('/') && !self.images.iter().any(|image| image.starts_with(name));
        let is_input = is_folder_of_pictures || (locate(&self.name).is_some() && (is_picture(name) || !name.exists()));
        ensure!(
            self.exact_name || !is_input,
            "the name is {:?}, which is an input. Put the person's name before the pictures, or give --exact-name",
            self.name
        );
        Ok(())
    }

    fn check_spelling(&self, people: &[Person]) -> reid_engine::Result<()> {
        let is_new = !self.exact_name && people.iter().all(|person| person.name != self.name);
        match people.iter().find(|person| is_new && spelling::folded(&person.name) == spelling::folded(&self.name)) {
            Some(Person { name, .. }) => Err(Error::Policy(format!(
                "it has {name:?}, which differs from {:?} only in case, spacing, zeros or Unicode form. Use that name for the \
                 same person, or give --exact-name for another",
                self.name
            ))),
            None => Ok(()),
        }
    }

    fn pictures(&self, model: &Model, sources: &[String]) -> Result<Vec<RgbImage>> {
        let (sources, mut pictures) = (Vec::from_iter(sources.iter().map(String::as_str)), Vec::new());
        for_each_crop(&sources, Some(model.input()).filter(|_| !self.keep_pictures), |index, crop| {
            match crop {
                Ok(crop) => pictures.push((index, crop)),
                Err(cause) => pipeline::report_failure(sources[index], &format!("{cause:#}")),
            }
            Ok(())
        })?;
        let failed = sources.len() - pictures.len();
        ensure!(failed == 0, "nobody was enrolled, because {failed} of the pictures failed");
        pictures.sort_by_key(|(index, _)| *index);
        Ok(pictures.into_iter().map(|(_, picture)| picture).collect())
    }

    fn track_in(&self, path: &Path, model: &Model) -> Result<Subject> {
        let (filter, id, mut visits) = (self.filter.filter(), self.track.map(i64::from), Vec::new());
        let listed = archive::open(path)?.each_file(|file| {
            let (gallery, mut found) = (Gallery::open(file)?, HashMap::<_, Vec<_>>::new());
            let rows = gallery.rows().filter(|row| row.track() == id && filter.admits(&row.details));
            rows.for_each(|row| found.entry(row.visit()).or_default().push(row));
            for rows in found.values() {
                let chosen = rows.iter().step_by(rows.len().div_ceil(MOST_OF_A_TRACK));
                let chosen: Vec<_> = chosen.map(|row| (found_in(file, *row), gallery.uncentred(row))).collect();
                visits.push((chosen, gallery.fingerprint() == model.fingerprint()));
            }
            Ok(())
        });
        listed?.whole()?;
        let (rows, is_of_model) = match &mut visits[..] {
            [] => bail!("{}: it has no track {}", path.display(), id.unwrap_or_default()),
            [visit] => std::mem::take(visit),
            [first, second, ..] => bail!(
                "{}: several clips have that track, such as {} and {}; name one gallery, or give --camera, --from or --to",
                path.display(),
                first.0[0].0.source,
                second.0[0].0.source
            ),
        };
        if rows.iter().all(|(row, _)| locate(&row.source).is_some() && !has_changed(row)) {
            return self
                .pictures(model, &Vec::from_iter(rows.into_iter().map(|(row, _)| row.source)))
                .map(Subject::Pictures);
        }
        let gone = format!("{}: its footage is gone or has changed", rows[0].0.source);
        ensure!(is_of_model && !model.has_adapters(), "{gone}, and its rows are not what this model routes by");
        note(format!(
            "warning: {gone}, so its stored rows are enrolled. They cover only their own domain, and leave no pictures to keep"
        ));
        Ok(Subject::Rows(rows.into_iter().map(|(_, embedding)| embedding).collect()))
    }

    fn change(
        &self,
        policy: &mut Policy,
        model: &Model,
        enrol: impl FnOnce(&mut Policy) -> reid_engine::Result<()>,
    ) -> reid_engine::Result<()> {
        policy.check_model(model)?;
        if self.one_mean && !policy.has_one_mean() {
            return Err(Error::Policy("it matches every picture, and --one-mean is for a new policy".into()));
        }
        let before = policy.people();
        self.check_spelling(&before)?;
        if !self.paper_threshold {
            policy.settle_threshold(model, &self.name, self.threshold)?;
        }
        enrol(policy)?;
        if self.paper_threshold {
            policy.use_paper_threshold()?;
        }
        let others = self.min_recall.unwrap_or(SOUND_RECALL);
        policy.check_recall(&before, |name| if name == self.name { 0.0 } else { others })
    }
}

pub fn likeness(
    settings: &Settings,
    engine_device: reid_engine::Device,
    model: &Model,
    pictures: &[RgbImage],
    domain: Option<&str>,
) -> Result<Likeness> {
    let crops = pictures.iter().map(as_crop).collect::<Result<Vec<_>, _>>()?;
    Likeness::embed(model, &settings.options().device(engine_device), &crops, domain).context("nobody was enrolled")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { policy: path, name, trained, settings, .. } = arguments;
    arguments.check_name_is_no_input()?;
    let model = &settings.load_model()?;
    arguments.domain.check(model)?;
    let device = settings.start(model, None)?.device();
    let subject = match &arguments.gallery {
        Some(gallery) => arguments.track_in(gallery, model)?,
        None => Subject::Pictures(arguments.pictures(model, &arguments.area.sources(&arguments.images)?)?),
    };
    let (pictures, rows) = match &subject {
        Subject::Pictures(pictures) => (&pictures[..], &[][..]),
        Subject::Rows(rows) => (&[][..], &rows[..]),
    };
    let likeness =
        rows.is_empty().then(|| likeness(settings, device, model, pictures, arguments.domain.name())).transpose()?;
    let enrol = |policy: &mut Policy| match &likeness {
        Some(likeness) => policy.enrol(name, likeness, *trained),
        None => policy.add(Enrolment { name, frozen: rows, stored: rows, trained: *trained }),
    };
    let new = if arguments.one_mean { Policy::with_one_mean(model) } else { Policy::new(model) };
    let change = |policy: &mut Policy| arguments.change(policy, model, enrol);
    let (policy, ()) =
        Policy::edit_or_start(path, Some(new), arguments.min_recall.unwrap_or(0.0), change).map_err(naming(path))?;

    report(path, &policy);
    warn_of_low_recall(policy.people().iter().filter(|person| person.name == *name));
    match arguments.keep_pictures {
        true if pictures.is_empty() => {}
        true => kept::keep(path, name, pictures).context(AfterWriting(path.clone()))?,
        false => note("a new model will need these pictures again; --keep-pictures keeps them for `forget migrate`"),
    }
    Ok(())
}
