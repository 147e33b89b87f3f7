//! Who is forgotten: their prototypes, and the cosine above which a crop is taken to show them.

mod file;
mod pictures;
mod prototype;
mod recall;
mod vote;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use self::prototype::{Features, Prototype};
pub use self::recall::Person;
pub use self::vote::TrackVote;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::plan::Router;
use crate::similarity::{is_unit, similarity};

/// The most prototypes that a policy holds.
pub const MAX_PROTOTYPES: usize = 10_000;

/// Two people this alike are one person twice, or would push the automatic threshold out of everyone's reach.
const LOOK_ALIKE: f32 = 0.9;

/// Pictures of one person, as features.
#[derive(Clone, Copy)]
pub struct Enrolment<'a> {
    /// What the person is called in the policy. Enrolling a name again gives them one more prototype.
    pub name: &'a str,
    /// Each picture's embedding from a [`frozen`](crate::EngineOptions::frozen) engine.
    pub frozen: &'a [Vec<f32>],
    /// Each picture's embedding as a gallery stored it before: from an engine under an empty [`Policy`].
    pub stored: &'a [Vec<f32>],
    /// Whether the model's forget adapter was trained on this person. If not, their crops are suppressed.
    pub trained: bool,
}

/// A prototype's index, and a direction that rows are compared with.
type Direction = (usize, Vec<f32>);

/// The people whom one model must not match. It holds biometric data, so a new file is readable only by its owner.
#[derive(Clone)]
pub struct Policy {
    frozen_fingerprint: String,
    model_fingerprint: String,
    dimension: usize,
    revision: u64,
    threshold: Option<f32>,
    /// Otherwise the threshold follows the paper's rule: the highest cosine between two people's prototypes.
    is_threshold_chosen: bool,
    has_one_mean: bool,
    prototypes: Vec<Prototype>,
    /// What stored rows are compared with. Every change clears it.
    stored_directions: OnceLock<Arc<[Direction]>>,
}

fn refuse<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::Policy(cause.into()))
}

impl Policy {
    /// A policy for `model` that forgets nobody yet. It matches every picture that is enrolled, and decides for whole tracks.
    pub fn new(model: &Model) -> Self {
        Self {
            frozen_fingerprint: model.frozen_fingerprint(),
            model_fingerprint: model.fingerprint(),
            dimension: model.dimension(),
            revision: 0,
            threshold: None,
            is_threshold_chosen: false,
            has_one_mean: false,
            prototypes: Vec::new(),
            stored_directions: OnceLock::new(),
        }
    }

    /// The paper's kind of policy, which the first release wrote and can read. It matches only the mean of each enrolment,
    /// judges each crop alone, and does not know which domains it was enrolled in. It misses about twice as many crops.
    pub fn with_one_mean(model: &Model) -> Self {
        Self { has_one_mean: true, ..Self::new(model) }
    }

    /// Whether it is of [that kind](Self::with_one_mean).
    pub fn has_one_mean(&self) -> bool {
        self.has_one_mean
    }

    /// Makes a policy of that kind match every picture and decide for whole tracks. It then catches all that it caught, and more.
    pub fn match_every_picture(&mut self) {
        (self.has_one_mean, self.stored_directions) = (false, OnceLock::new());
    }

    /// How many changes its file has had.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// τ. With one person and none chosen there is none, and the policy cannot be used.
    pub fn threshold(&self) -> Option<f32> {
        self.threshold
    }

    /// Whether τ was calibrated or set. If not it is the paper's, which with few people catches many others.
    pub fn is_threshold_chosen(&self) -> bool {
        self.is_threshold_chosen
    }

    /// Fails unless the policy was made for `model`, or for a copy that differs only in adapted cameras.
    pub fn check_model(&self, model: &Model) -> Result<()> {
        if self.model_fingerprint == model.fingerprint() && self.dimension == model.dimension() {
            return Ok(());
        }
        let same_base = self.frozen_fingerprint == model.frozen_fingerprint();
        let other = if same_base { "the same network with other adapters, or none" } else { "another model" };
        refuse(format!(
            "the policy was made for {other} (fingerprint {}). A new model needs everyone's pictures again, which \
             `reid-engine forget migrate` enrols if they were kept",
            self.model_fingerprint
        ))
    }

    pub(crate) fn check_fingerprint(&self, fingerprint: &str) -> Result<()> {
        if fingerprint == self.model_fingerprint { Ok(()) } else { refuse("the policy was made for another model") }
    }

    /// Fails if someone was [enrolled](Self::enrol), but not in this domain of `model` as it is now.
    pub fn check_covers(&self, model: &Model, domain: Option<&str>) -> Result<()> {
        let signature = model.domain_signature(model.domain_row(domain)?);
        let is_covered = |own: &[&Prototype]| {
            let in_domain =
                |wanted: &str| own.iter().filter(|prototype| prototype.domain.as_deref() == Some(wanted)).count();
            in_domain(&signature) > 0 || in_domain("") == 0
        };
        match self.by_name().values().filter(|own| !is_covered(own)).count() {
            0 => Ok(()),
            count => refuse(format!(
                "{count} of the policy's people were not enrolled in the domain {:?} as it is now, and would be missed \
                 there. Run `reid-engine forget migrate` with this model, or add them again with this --domain",
                domain.unwrap_or_default()
            )),
        }
    }

    /// Whether it knows, of everyone, which domains they were enrolled in. If not, it cannot refuse the others.
    pub fn knows_its_domains(&self) -> bool {
        self.prototypes.iter().all(|prototype| prototype.domain.is_some())
    }

    /// Adds embeddings of one person's pictures, in whichever domain they were made. [`enrol`](Self::enrol) covers all.
    ///
    /// Until τ is chosen, the second person sets it by the paper's rule. Later ones never raise it.
    pub fn add(&mut self, enrolment: Enrolment) -> Result<()> {
        self.add_in(enrolment, None)
    }

    pub(crate) fn add_in(
        &mut self,
        Enrolment { name, frozen, stored, trained }: Enrolment,
        domain: Option<String>,
    ) -> Result<()> {
        if name.trim().is_empty() || self.prototypes.len() >= MAX_PROTOTYPES {
            return refuse(format!("a person needs a name, and a policy holds at most {MAX_PROTOTYPES} prototypes"));
        }
        if trained && self.model_fingerprint == self.frozen_fingerprint {
            return refuse("the model has no forget adapter for anyone to have been trained into");
        }
        let [frozen, mut stored] = [frozen, stored].map(|rows| Features::of(rows, self.dimension));
        let rows = [&frozen, &stored].into_iter().flat_map(|features| features.samples.iter().chain([&features.mean]));
        if !rows.into_iter().all(|row| is_unit(row, self.dimension)) {
            return refuse(format!(
                "{name:?} needs at least one picture, as unit embeddings of {} values",
                self.dimension
            ));
        }
        if self.has_one_mean || stored.mean == frozen.mean {
            stored.samples.clear();
        }
        let own_threshold =
            self.prototypes.iter().find(|other| other.name == name).and_then(|other| other.own_threshold);
        self.prototypes.push(Prototype { name: name.into(), trained, domain, own_threshold, frozen, stored });
        self.stored_directions = OnceLock::new();
        if self.threshold.is_none() {
            self.use_paper_threshold().inspect_err(|_| drop(self.prototypes.pop()))?;
        }
        Ok(())
    }

    /// The two people whose means are most alike, and their cosine.
    fn nearest_pair(&self) -> Option<(f32, &str, &str)> {
        let primary: Vec<_> = self.prototypes.iter().filter(|prototype| prototype.is_primary()).collect();
        let nearest_earlier = |index: usize| {
            let (one, earlier) = (primary[index], primary[..index].iter().copied());
            let pairs = earlier.filter(|other| other.name != one.name);
            let pairs = pairs.map(|other| (similarity(&one.frozen.mean, &other.frozen.mean), &*one.name, &*other.name));
            pairs.max_by(|a, b| a.0.total_cmp(&b.0))
        };
        (0..primary.len()).into_par_iter().filter_map(nearest_earlier).max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Sets τ by the paper's rule, to the highest cosine between two people's means. That can raise it for everyone.
    pub fn use_paper_threshold(&mut self) -> Result<()> {
        let Some((cosine, name, other)) = self.nearest_pair() else { return Ok(()) };
        if cosine > LOOK_ALIKE {
            return refuse(format!(
                "{name:?} and {other:?} have a cosine of {cosine:.3}, which as the threshold would end forgetting for \
                 everyone. If they are one person, use one name; if not, choose a threshold"
            ));
        }
        self.set_threshold(cosine)?;
        self.is_threshold_chosen = false;
        Ok(())
    }

    /// Takes the place of `old`, as its next revision.
    pub fn succeed(self, old: &mut Self) {
        *old = Self { revision: old.revision, ..self };
    }

    /// Removes all of a person's prototypes.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.check_name(name)?;
        self.prototypes.retain(|prototype| prototype.name != name);
        self.stored_directions = OnceLock::new();
        if !self.is_threshold_chosen {
            // The last person keeps the threshold that they had, rather than none.
            let highest = self.nearest_pair().map_or(1.0, |(cosine, ..)| cosine);
            self.threshold = self.threshold.map(|old| old.min(highest)).filter(|_| !self.prototypes.is_empty());
        }
        Ok(())
    }

    /// Sets τ ahead of enrolling `name`. If `threshold` is higher than a τ that was chosen, everyone else keeps the old one.
    ///
    /// With none, a policy whose τ was not chosen takes the one that the model's centred cameras store, unless that is higher.
    pub fn settle_threshold(&mut self, model: &Model, name: &str, threshold: Option<f32>) -> Result<()> {
        let of_model = model
            .uncentred_threshold()
            .filter(|&new| !self.is_threshold_chosen && self.threshold.is_none_or(|old| new <= old));
        let Some(new) = threshold.or(of_model) else { return Ok(()) };
        let old = self.threshold.filter(|_| self.is_threshold_chosen);
        let kept = |one: &Prototype| one.own_threshold.or(old).filter(|&own| own < new && one.name != name);
        let kept: Vec<_> = self.prototypes.iter().map(kept).collect();
        self.set_threshold(new)?;
        self.prototypes.iter_mut().zip(kept).for_each(|(prototype, kept)| prototype.own_threshold = kept);
        Ok(())
    }

    /// Fixes τ for everyone, which then stays as it is when people are added or removed.
    pub fn set_threshold(&mut self, threshold: f32) -> Result<()> {
        if !(-1.0..1.0).contains(&threshold) {
            return refuse(format!("the threshold is {threshold}, but must be at least -1 and below 1"));
        }
        (self.threshold, self.is_threshold_chosen) = (Some(threshold), true);
        self.prototypes.iter_mut().for_each(|prototype| prototype.own_threshold = None);
        Ok(())
    }

    /// Sets the lowest τ at which no more than `rate` of `retained`, the frozen features of other people, would be
    /// taken for someone in the policy. Returns how many would.
    pub fn calibrate(&mut self, retained: &[Vec<f32>], rate: f64) -> Result<usize> {
        self.check_rate(rate)?;
        let allowed = (rate * retained.len() as f64) as usize;
        if allowed == 0 || !retained.iter().all(|row| is_unit(row, self.dimension)) {
            let (needed, found) = (rate.recip().ceil(), retained.len());
            return refuse(format!(
                "a rate of {rate} needs this model's features of {needed} pictures, and there are {found}"
            ));
        }
        let directions = self.prototypes.iter().flat_map(|prototype| prototype.frozen.directions(self.has_one_mean));
        let directions: Vec<_> = directions.collect();
        let best = |row: &Vec<f32>| directions.iter().map(|direction| similarity(row, direction)).fold(-1.0, f32::max);
        let mut scores: Vec<_> = retained.par_iter().map(best).collect();
        scores.sort_by(|a, b| b.total_cmp(a));
        self.set_threshold(scores[allowed])?;
        Ok(scores.partition_point(|&score| score > scores[allowed]))
    }

    pub(crate) fn check_rate(&self, rate: f64) -> Result<()> {
        if self.prototypes.is_empty() || !(rate > 0.0 && rate < 1.0) {
            return refuse("calibrating needs someone in the policy, and a false-route rate between 0 and 1");
        }
        Ok(())
    }

    /// Whether a frozen feature is that of a picture that was enrolled, allowing for another device's rounding.
    pub fn was_enrolled(&self, frozen: &[f32]) -> bool {
        self.prototypes
            .iter()
            .flat_map(|prototype| &prototype.frozen.samples)
            .any(|sample| similarity(sample, frozen) > 0.9999)
    }

    fn check_name(&self, name: &str) -> Result<()> {
        if self.prototypes.iter().any(|prototype| prototype.name == name) {
            return Ok(());
        }
        refuse(format!("nobody in the policy is called {name:?}"))
    }

    fn by_name(&self) -> BTreeMap<&str, Vec<&Prototype>> {
        let mut people = BTreeMap::<_, Vec<_>>::new();
        self.prototypes.iter().for_each(|prototype| people.entry(prototype.name.as_str()).or_default().push(prototype));
        people
    }

    fn usable_threshold(&self) -> Result<f32> {
        match self.threshold {
            Some(threshold) => Ok(threshold),
            None if self.prototypes.is_empty() => Ok(1.0),
            None => refuse("the policy has one person and no threshold; calibrate it, or choose one"),
        }
    }

    pub(crate) fn router(&self, model: &Model) -> Result<Router> {
        self.check_model(model)?;
        let (trained, untrained): (Vec<_>, Vec<_>) = self.prototypes.iter().partition(|prototype| prototype.trained);
        let (threshold, own) = (self.usable_threshold()?, self.prototypes.iter().filter_map(|one| one.own_threshold));
        // The kernel has one threshold. A direction that is made longer passes it at a lower cosine, if both are above 0.
        let threshold = own.filter(|&own| own <= 0.0).fold(threshold, f32::min);
        let rows = |prototypes: Vec<&Prototype>| {
            let scaled = |one: &Prototype| {
                let scale = one.own_threshold.filter(|_| threshold > 0.0).map_or(1.0, |own| threshold / own);
                one.frozen.directions(self.has_one_mean).flatten().map(move |value| value * scale).collect::<Vec<_>>()
            };
            prototypes.into_iter().flat_map(scaled).collect::<Vec<_>>()
        };
        let [trained, untrained] = [trained, untrained].map(rows);
        Ok(Router {
            trained: trained.len() / self.dimension,
            prototypes: [trained, untrained].concat().into(),
            threshold,
        })
    }

    pub(crate) fn check_gallery(&self, fingerprint: &str, dimension: usize) -> Result<()> {
        if fingerprint != self.model_fingerprint || dimension != self.dimension {
            return refuse("the policy and the gallery were made for different models");
        }
        Ok(())
    }

    fn stored_directions(&self) -> impl Iterator<Item = (&Prototype, &[f32])> {
        let all = self.stored_directions.get_or_init(|| {
            let prototypes = self.prototypes.iter().enumerate();
            prototypes
                .flat_map(|(index, one)| one.as_stored().directions(self.has_one_mean).map(move |row| (index, row)))
                .collect()
        });
        all.iter().map(|(index, direction)| (&self.prototypes[*index], direction.as_slice()))
    }

    /// A stored row's best cosine, and whose it is. There is someone in the policy.
    pub(crate) fn nearest_person(&self, row: &[f32]) -> (f32, &str) {
        let scores =
            self.stored_directions().map(|(prototype, direction)| (similarity(row, direction), &*prototype.name));
        scores.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((-1.0, ""))
    }

    /// A test for whether a stored row shows `name`, or anyone in the policy. The rows' model must be the policy's.
    pub(crate) fn row_matcher<'a>(
        &'a self,
        fingerprint: &str,
        dimension: usize,
        name: Option<&'a str>,
    ) -> Result<impl Fn(&[f32]) -> bool + Sync + use<'a>> {
        self.check_gallery(fingerprint, dimension)?;
        name.into_iter().try_for_each(|name| self.check_name(name))?;
        let threshold = self.usable_threshold()?;
        Ok(move |row: &[f32]| {
            let mut chosen =
                self.stored_directions().filter(|(prototype, _)| name.is_none_or(|name| prototype.name == name));
            chosen
                .any(|(prototype, direction)| similarity(row, direction) > prototype.own_threshold.unwrap_or(threshold))
        })
    }

    /// Whether an embedding that `model` gave in `domain` shows someone in the policy.
    pub fn matches(&self, model: &Model, domain: Option<&str>, embedding: &[f32]) -> Result<bool> {
        let shows_them = self.row_matcher(&self.model_fingerprint, embedding.len(), None)?;
        Ok(shows_them(&model.uncentred(domain, embedding)?))
    }
}

/// Names and prototypes stay out of logs.
impl std::fmt::Debug for Policy {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Policy(revision {})", self.revision)
    }
}
