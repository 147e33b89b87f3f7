//! Pictures of one person, embedded in every way that a policy needs.

use crate::engine::{Engine, EngineOptions, Precision};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::pixels::Crop;
use crate::policy::{Enrolment, Policy};

/// Of a model with more, the training domains that come last are left uncovered.
const MOST_DOMAINS: usize = 32;

/// What [`Policy::enrol`] takes.
///
/// A domain's statistics move every embedding, so someone who was enrolled in one would be missed in another. Their
/// pictures are therefore embedded in each.
pub struct Likeness {
    fingerprint: String,
    /// The domain that was asked for comes first.
    domains: Vec<InDomain>,
}

struct InDomain {
    signature: String,
    frozen: Vec<Vec<f32>>,
    stored: Vec<Vec<f32>>,
}

impl Likeness {
    /// Embeds crops of one person. It is an error if any has no embedding. A policy that has
    /// [one mean](Policy::with_one_mean) takes only their embeddings in `domain`.
    ///
    /// They are embedded in float, whatever the options say, so that the policy suits both precisions.
    pub fn embed(model: &Model, options: &EngineOptions, crops: &[Crop], domain: Option<&str>) -> Result<Self> {
        let (model, asked) = (model.with_centring(false), model.domain_row(domain)?);
        let mut rows = Vec::from_iter(0..=model.domains().len());
        rows.sort_by_key(|&row| (row != asked, row > 0, row > 0 && model.domains()[row - 1].trained));
        rows.truncate(MOST_DOMAINS);
        let in_each_domain = |options: EngineOptions| {
            let mut engine = Engine::new(&model, &options.precision(Precision::Float))?;
            let embed = |row: &usize| {
                let domain = row.checked_sub(1).map(|index| model.domains()[index].name.as_str());
                let embeddings =
                    engine.embed(&crops.iter().map(|&crop| Crop { domain, ..crop }).collect::<Vec<_>>())?;
                let own = |(index, row): (usize, Result<&[f32], _>)| {
                    row.map(<[f32]>::to_vec)
                        .map_err(|cause| Error::InvalidInput(format!("picture {}: {cause}", index + 1)))
                };
                embeddings.iter().enumerate().map(own).collect::<Result<Vec<_>>>()
            };
            rows.iter().map(embed).collect::<Result<Vec<_>>>()
        };
        let frozen = in_each_domain(options.clone().frozen())?;
        let stored = match model.has_adapters() {
            true => in_each_domain(options.clone().forget(Policy::new(&model)))?,
            false => frozen.clone(),
        };
        let domains = rows.iter().zip(frozen).zip(stored);
        let domains =
            domains.map(|((&row, frozen), stored)| InDomain { signature: model.domain_signature(row), frozen, stored });
        Ok(Self { fingerprint: model.fingerprint(), domains: domains.collect() })
    }
}

impl Policy {
    /// Adds a person, or more pictures of one. `trained` is as in [`Enrolment`]. Nobody else's threshold rises.
    ///
    /// An engine under this policy then refuses a crop in any domain that the likeness did not cover, such as one that is
    /// added to the model later.
    pub fn enrol(&mut self, name: &str, likeness: &Likeness, trained: bool) -> Result<()> {
        self.check_fingerprint(&likeness.fingerprint)?;
        let (mut changed, has_one_mean) = (self.clone(), self.has_one_mean());
        for InDomain { signature, frozen, stored } in
            likeness.domains.iter().take(if has_one_mean { 1 } else { usize::MAX })
        {
            changed.add_in(
                Enrolment { name, frozen, stored, trained },
                Some(signature.clone()).filter(|_| !has_one_mean),
            )?;
        }
        *self = changed;
        Ok(())
    }
}

/// Embeddings stay out of logs.
impl std::fmt::Debug for Likeness {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Likeness({} domains)", self.domains.len())
    }
}
