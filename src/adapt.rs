//! Gives a new camera its own CSBN statistics, from unlabelled crops and with no training.

use crate::engine::{EngineOptions, Executor};
use crate::error::{Error, Result};
use crate::model::graph::{Norm, Statistics};
use crate::model::{ChannelStatistics, Model};
use crate::pixels::Crop;
use crate::plan::{Operator, Plan, table};

/// The fewest crops that [`adapt`] takes. A few hundred give steadier statistics.
pub const MIN_ADAPT_CROPS: usize = 16;

/// Returns a copy of `model` with the camera that took `crops` as one more domain, called `name`.
///
/// Each CSBN is measured in turn, with the camera's earlier rows in use. The new row stays out of the mean path, so
/// other cameras' embeddings and the model's fingerprint do not change.
pub fn adapt(model: &Model, options: &EngineOptions, name: &str, crops: &[Crop]) -> Result<Model> {
    Adaptation::measure(model, options, name, crops).map(|adaptation| adaptation.model)
}

/// An adapted model, and where it was measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adaptation {
    /// The model with the new domain.
    pub model: Model,
    /// As [`Engine::device_description`](crate::Engine::device_description) gives it.
    pub device_description: String,
    /// As [`Engine::fallback_reason`](crate::Engine::fallback_reason) gives it.
    pub fallback_reason: Option<String>,
    /// As [`Engine::step_down_reason`](crate::Engine::step_down_reason) gives it.
    pub step_down_reason: Option<String>,
}

impl Adaptation {
    /// Does what [`adapt`] does.
    pub fn measure(model: &Model, options: &EngineOptions, name: &str, crops: &[Crop]) -> Result<Self> {
        let plan = Plan::new(model.nodes());
        let norms: Vec<_> = (0..plan.steps.len()).filter_map(|step| Some((step, domain_norm(&plan, step)?))).collect();
        let refuse = |cause: String| Err(Error::InvalidInput(cause));
        if norms.is_empty() {
            return refuse(
                "the model has no per-domain statistics to adapt; any model can be centred, with `adapt --centre`"
                    .into(),
            );
        }
        check_new_name(model, name)?;
        if crops.len() < MIN_ADAPT_CROPS {
            return refuse(format!("adapting needs at least {MIN_ADAPT_CROPS} crops, and there are {}", crops.len()));
        }

        let crops: Vec<_> = crops.iter().map(|crop| crop.in_domain(name)).collect();
        // The whole network chooses the device and the kernels once, for all of its parts.
        let whole = Executor::new(model, &plan, options)?;
        whole.log_warnings();
        let (options, mut measured) = (&whole.settled(options), Vec::new());
        let (device_description, fallback_reason, step_down_reason) =
            (whole.description.clone(), whole.fallback_reason.clone(), whole.step_down_reason.clone());
        drop(whole);
        for (step, norm) in norms {
            let so_far = model.with_domain(name, &measured)?;
            let mut executor = Executor::new(&so_far, &Plan::new(so_far.nodes()).through(step), options)?;
            let tables = executor.run(&crops)?;
            if !tables.iter().all(|value| value.is_finite()) {
                return refuse(format!("the network overflowed on these crops before {:?}", plan.steps[step].node));
            }
            measured.push(pool_moments(&tables, &norm.centre));
        }
        Ok(Self { model: model.with_domain(name, &measured)?, device_description, fallback_reason, step_down_reason })
    }
}

pub(crate) fn check_new_name(model: &Model, name: &str) -> Result<()> {
    if name.is_empty() || model.check_domain(name).is_ok() {
        return Err(Error::InvalidInput(format!("the name {name:?} is empty, or is a domain of the model already")));
    }
    Ok(())
}

fn domain_norm(plan: &Plan, step: usize) -> Option<&Norm> {
    match &plan.steps[step].operator {
        Operator::Csbn(norm @ Norm { statistics: Statistics::Domain(_), .. }) => Some(norm),
        _ => None,
    }
}

/// The statistics of F + centre * m(F) over all pixels of all images, from each image's moments of F.
fn pool_moments(tables: &[f32], centre: &[f32]) -> ChannelStatistics {
    let channels = centre.len();
    let of_channel = |c: usize| {
        let row =
            |row: usize| tables.chunks(table::MOMENT_ROWS * channels).map(move |t| f64::from(t[row * channels + c]));
        let images = row(0).len() as f64;
        let means = || row(table::INPUT_MEAN).map(|mean| mean * (1.0 + f64::from(centre[c])));
        let mean = means().sum::<f64>() / images;
        let between: f64 = means().map(|of_image| (of_image - mean).powi(2)).sum();
        (mean as f32, ((row(table::INPUT_VARIANCE).sum::<f64>() + between) / images) as f32)
    };
    let (mean, variance) = (0..channels).map(of_channel).unzip();
    ChannelStatistics { mean, variance }
}
