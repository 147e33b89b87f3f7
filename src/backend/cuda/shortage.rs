//! Says how much memory an engine needs, when the GPU turns out not to have it.

use super::fault::Fault;
use super::kernels::input::Resizer;
use super::network::number_bytes;
use crate::backend::SLOTS;
use crate::plan::{Arena, Plan, Value};

/// It leaves out padding, and the driver's own memory.
fn needed_megabytes(plan: &Plan, resizer: &Resizer, batch: usize) -> usize {
    let len_of = |value: Value| if value.is_image() { resizer.image_len() } else { value.shape.len() };
    let maps = Arena::new(plan, |value| len_of(value) * number_bytes(value)).size();
    let weights: usize = plan.owners_of_weights().into_iter().map(|step| 2 * plan.steps[step].weights()).sum();
    (weights + batch * maps + SLOTS * resizer.capacity(batch)).div_ceil(1_000_000)
}

pub(super) fn explain(cause: Fault, plan: &Plan, resizer: &Resizer, batch: usize, free_bytes: usize) -> Fault {
    let Fault::OutOfMemory(cause) = cause else { return cause };
    let [needed, least] = [batch, 1].map(|batch| needed_megabytes(plan, resizer, batch));
    let smaller = if batch > 1 { format!(" ({least} MB for a batch of 1)") } else { String::new() };
    let free = free_bytes / 1_000_000;
    Fault::OutOfMemory(format!(
        "a batch of {batch} needs about {needed} MB of GPU memory{smaller}, and {free} MB are free: {cause}"
    ))
}
