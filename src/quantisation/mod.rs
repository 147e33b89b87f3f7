//! Prepares a model for 8 bits from unlabelled crops, and checks the result on some that it held out.

mod ranges;

use self::ranges::Watcher;
use crate::backend::cost::Costs;
use crate::backend::cpu::Isa;
use crate::engine::{EngineOptions, Executor};
use crate::error::{Error, Result};
use crate::model::{Model, Ranges};
use crate::pixels::Crop;
use crate::plan::{Plan, Step};
use crate::similarity::similarity;

/// One crop in so many is held out.
const HELD_OUT_EVERY: usize = 5;
/// Each layer is tried alone on so many crops, to see how much it hurts.
const TRIAL_CROPS: usize = 8;
/// Crops are all alike if their pixels are on average fewer levels than this from their mean picture's.
const LEAST_SPREAD: f64 = 6.0;

/// A model with ranges for 8 bits, and how its embeddings compare with those in float.
///
/// The model keeps its float weights and its fingerprint, so its galleries and policies work in both precisions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Quantisation {
    /// The model with its ranges.
    pub model: Model,
    /// The layers that stay in float for the bound to hold, the one that hurt most first.
    pub kept_in_float: Vec<String>,
    /// The share of the network's multiplications that are in 8 bits.
    pub share_in_8_bits: f64,
    /// Whether a GPU should gain enough by that for [`Precision::Auto`](crate::Precision::Auto) to take 8 bits.
    pub suits_a_gpu: bool,
    /// The same for this machine's processor.
    pub suits_this_cpu: bool,
    /// How many of the crops were left out of the ranges. The figures below are of those.
    pub held_out: usize,
    /// The median cosine between a crop's embeddings in the two precisions.
    pub median_cosine: f32,
    /// The least such cosine.
    pub worst_cosine: f32,
    /// How many have the same nearest neighbour in both precisions, among the other crops' float embeddings.
    pub same_neighbour: usize,
    /// The share of the maps' values that lay outside their ranges, and so were clipped.
    pub clipped_share: f64,
    /// Where the embeddings were compared, as [`Engine::device_description`](crate::Engine::device_description) gives it.
    pub device_description: String,
    /// As [`Engine::fallback_reason`](crate::Engine::fallback_reason) gives it.
    pub fallback_reason: Option<String>,
    /// As [`Engine::step_down_reason`](crate::Engine::step_down_reason) gives it.
    pub step_down_reason: Option<String>,
}

impl Quantisation {
    /// The fewest crops that [`measure`](Self::measure) takes.
    pub const MIN_CROPS: usize = 100;
    /// The command line's `max_distance`, which is a cosine of 0.98.
    pub const USUAL_MAX_DISTANCE: f32 = 0.2;

    /// Measures ranges on four in five of `crops`, which should be like those that the model will see.
    ///
    /// The layers that hurt most then stay in float, until no other crop's embedding is further than `max_distance` from
    /// its embedding in float.
    pub fn measure(model: &Model, options: &EngineOptions, crops: &[Crop], max_distance: f32) -> Result<Self> {
        check(model, crops, max_distance)?;
        let is_held_out = |index: &usize| index % HELD_OUT_EVERY == HELD_OUT_EVERY - 1;
        let (held_out, measured): (Vec<_>, Vec<_>) = (0..crops.len()).partition(is_held_out);
        let pick = |indices: &[usize]| indices.iter().map(|&index| crops[index]).collect::<Vec<_>>();
        let plan = Plan::new(model.nodes());
        let mut watcher = Watcher::new(model, &plan, options)?;
        let all = watcher.ranges(&pick(&measured))?;
        let clipped_share = watcher.clipped_share(&all, &pick(&held_out))?;
        drop(watcher);

        // The plan with most in 8 bits chooses the device and the kernels once, for all the trials.
        let whole = Executor::new(model, &plan.in_8_bits(&all), options)?;
        whole.log_warnings();
        let options = whole.settled(options);
        let Executor { description: device_description, fallback_reason, step_down_reason, .. } = { whole };
        let float = embed(model, &plan, &options, crops)?;
        let rounded = |layers: &[String], indices: &[usize]| {
            let ranges = Ranges { layers: layers.iter().cloned().collect(), ..all.clone() };
            let rows = embed(model, &plan.in_8_bits(&ranges), &options, &pick(indices))?;
            let mut distances: Vec<_> = rows.iter().zip(indices).map(|(row, &i)| distance(row, &float[i])).collect();
            distances.sort_by(f32::total_cmp);
            Ok::<_, Error>(Trial { ranges, rows, distances })
        };

        let mut layers: Vec<_> = all.layers.iter().cloned().collect();
        let (mut best, mut count) = (rounded(&layers, &held_out)?, layers.len());
        if best.worst() > max_distance {
            let few: Vec<_> =
                measured.iter().copied().step_by(measured.len() / TRIAL_CROPS).take(TRIAL_CROPS).collect();
            let alone = |layer: String| Ok((rounded(std::slice::from_ref(&layer), &few)?.squares(), layer));
            let mut hurts = layers.into_iter().map(alone).collect::<Result<Vec<_>>>()?;
            hurts.sort_by(|a, b| a.0.total_cmp(&b.0));
            layers = hurts.into_iter().map(|(_, layer)| layer).collect();
            // The bound holds with the first `count` layers, and fails with the first `too_many`.
            let mut too_many = std::mem::take(&mut count);
            best = rounded(&[], &held_out)?;
            while too_many - count > 1 {
                let middle = count.midpoint(too_many);
                match rounded(&layers[..middle], &held_out)? {
                    trial if trial.worst() <= max_distance => (best, count) = (trial, middle),
                    _ => too_many = middle,
                }
            }
        }

        let nearest = |row: &[f32], own: usize| {
            let others = (0..crops.len()).filter(|&other| other != own);
            others.max_by(|&a, &b| similarity(row, &float[a]).total_cmp(&similarity(row, &float[b])))
        };
        let keeps_neighbour = |&(row, &own): &(&Vec<f32>, &usize)| nearest(row, own) == nearest(&float[own], own);
        let integer = plan.in_8_bits(&best.ranges);
        let flops_in_8_bits: u64 = integer.steps.iter().filter(|step| step.is_integer()).map(Step::flops).sum();
        let cosine = |distance: f32| 1.0 - distance * distance / 2.0;
        Ok(Self {
            model: model.with_ranges(&best.ranges)?,
            kept_in_float: layers[count..].iter().rev().cloned().collect(),
            share_in_8_bits: flops_in_8_bits as f64 / plan.steps.iter().map(Step::flops).sum::<u64>().max(1) as f64,
            suits_a_gpu: Costs::GPU.favour(&integer, &plan),
            suits_this_cpu: Costs::cpu(Isa::choose()?).favour(&integer, &plan),
            held_out: held_out.len(),
            median_cosine: cosine(best.distances[(held_out.len() - 1) / 2])
                .midpoint(cosine(best.distances[held_out.len() / 2])),
            worst_cosine: cosine(best.worst()),
            same_neighbour: best.rows.iter().zip(&held_out).filter(keeps_neighbour).count(),
            clipped_share,
            device_description,
            fallback_reason,
            step_down_reason,
        })
    }
}

/// Some crops' embeddings with some layers in 8 bits.
struct Trial {
    ranges: Ranges,
    rows: Vec<Vec<f32>>,
    /// From the float embeddings, in rising order.
    distances: Vec<f32>,
}

impl Trial {
    fn worst(&self) -> f32 {
        self.distances[self.distances.len() - 1]
    }

    fn squares(&self) -> f32 {
        similarity(&self.distances, &self.distances)
    }
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

fn embed(model: &Model, plan: &Plan, options: &EngineOptions, crops: &[Crop]) -> Result<Vec<Vec<f32>>> {
    let rows = Executor::new(model, plan, options)?.run(crops)?;
    if !rows.iter().all(|value| value.is_finite()) {
        return Err(Error::InvalidInput("the network overflows on some of these crops".into()));
    }
    Ok(rows.chunks(model.dimension()).map(<[f32]>::to_vec).collect())
}

fn check(model: &Model, crops: &[Crop], max_distance: f32) -> Result<()> {
    let (least, count) = (Quantisation::MIN_CROPS, crops.len());
    let cause = if !(max_distance > 0.0 && max_distance <= 2.0) {
        format!("the largest distance is {max_distance}, but must be above 0 and at most 2")
    } else if count < least {
        format!("quantising needs at least {least} crops, and there are {count}")
    } else if crops.iter().any(|crop| crop.image.is_on_gpu()) {
        "ranges are measured on the CPU, and a crop is in GPU memory".into()
    } else if spread(model, crops) < LEAST_SPREAD {
        "the crops are all alike, so their ranges would not hold for others; give crops of many people".into()
    } else {
        return Ok(());
    };
    Err(Error::InvalidInput(cause))
}

/// The mean distance, in levels, of a pixel from the same pixel of the mean picture.
fn spread(model: &Model, crops: &[Crop]) -> f64 {
    let sample = crops.iter().step_by(crops.len() / Quantisation::MIN_CROPS);
    let pictures: Vec<_> = sample.map(|crop| model.input().resized(crop)).collect();
    let of_place = |place: usize| {
        let levels = || pictures.iter().map(move |picture| f64::from(picture[place]));
        let mean = levels().sum::<f64>() / pictures.len() as f64;
        levels().map(|level| (level - mean).abs()).sum::<f64>()
    };
    (0..pictures[0].len()).map(of_place).sum::<f64>() / (pictures.len() * pictures[0].len()) as f64
}
