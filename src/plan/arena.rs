//! Gives every value a place in one buffer. Values that are never alive together share memory.

use std::ops::{Range, RangeInclusive};

use super::{Plan, Value};

/// Places for one image, in whatever unit `size_of` counts.
pub(crate) struct Arena {
    places: Vec<Range<usize>>,
}

impl Arena {
    pub fn new(plan: &Plan, size_of: impl Fn(Value) -> usize) -> Self {
        Self::grouped(plan, (0..plan.steps.len()).map(|step| step..step + 1), &[], size_of)
    }

    /// For steps that run in groups, each of which reads and writes all its values at once. The `early` values
    /// have their places from the start.
    ///
    /// Places the largest values first, each in the lowest gap that is free for its whole life.
    pub fn grouped(
        plan: &Plan,
        groups: impl Iterator<Item = Range<usize>>,
        early: &[Value],
        size_of: impl Fn(Value) -> usize,
    ) -> Self {
        let mut lives = lifetimes(plan, groups);
        early.iter().for_each(|value| lives[value.index] = 0..=*lives[value.index].end());
        let mut values: Vec<_> = [plan.image].into_iter().chain(plan.steps.iter().map(|step| step.output)).collect();
        values.sort_by_key(|&value| std::cmp::Reverse(size_of(value)));

        let mut places = vec![0..0; values.len()];
        for value in values {
            let life = &lives[value.index];
            let overlaps = |other: &RangeInclusive<usize>| other.start() <= life.end() && life.start() <= other.end();
            let mut taken: Vec<_> = places.iter().zip(&lives).filter(|(_, other)| overlaps(other)).collect();
            taken.sort_by_key(|(place, _)| place.start);
            let size = size_of(value);
            let start = taken.iter().fold(
                0,
                |start, (place, _)| {
                    if start + size <= place.start { start } else { start.max(place.end) }
                },
            );
            places[value.index] = start..start + size;
        }
        Self { places }
    }

    pub fn offset(&self, value: Value) -> usize {
        self.places[value.index].start
    }

    pub fn size(&self) -> usize {
        self.places.iter().map(|place| place.end).max().unwrap_or(0)
    }
}

/// From the group that writes each value to the last one that reads it. Groups count from 1.
fn lifetimes(plan: &Plan, groups: impl Iterator<Item = Range<usize>>) -> Vec<RangeInclusive<usize>> {
    let mut lives = vec![0..=0; plan.steps.len() + 1];
    for (group, now) in groups.zip(1..) {
        for step in &plan.steps[group] {
            lives[step.output.index] = now..=now;
            step.inputs.iter().for_each(|input| lives[input.index] = *lives[input.index].start()..=now);
        }
    }
    // The image stays, so that benchmarks can run the network again on real values.
    for output in plan.outputs.iter().chain([&plan.image]) {
        lives[output.index] = *lives[output.index].start()..=usize::MAX;
    }
    lives
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::graph::Shape;
    use crate::plan::{Operator, Step};

    fn plan_of(sizes: &[usize], mut inputs_of: impl FnMut(usize) -> Vec<usize>) -> Plan {
        let value =
            |index: usize| Value { index, shape: Shape::rows(1, sizes[index]), is_feature_map: true, levels: None };
        let step = |index| {
            let inputs = inputs_of(index).into_iter().map(value).collect();
            Step { node: String::new(), operator: Operator::Normalise, inputs, output: value(index), repeats: None }
        };
        Plan { image: value(0), steps: (1..sizes.len()).map(step).collect(), outputs: Vec::new() }
    }

    #[test]
    fn a_chain_needs_two_buffers_beside_the_image() {
        let plan = plan_of(&[100; 20], |index| vec![index - 1]);
        assert_eq!(Arena::new(&plan, |value| value.shape.len()).size(), 300);
    }

    #[test]
    fn no_value_is_overwritten_before_its_last_reader_has_finished() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let sizes: Vec<_> = (0..30).map(|_| random.usize(1..50)).collect();
            let plan = plan_of(&sizes, |index| vec![index - 1, random.usize(..index)]);
            let steps: Vec<_> = (0..plan.steps.len()).collect();
            let groups = steps.chunks(random.usize(1..4)).map(|group| group[0]..group[0] + group.len());
            let arena = Arena::grouped(&plan, groups.clone(), &[], |value| value.shape.len());
            let place = |value: Value| arena.offset(value)..arena.offset(value) + value.shape.len();
            let mut owners = vec![0; arena.size()];
            for group in groups.map(|group| &plan.steps[group]) {
                group.iter().for_each(|step| owners[place(step.output)].fill(step.output.index));
                for &input in group.iter().flat_map(|step| &step.inputs) {
                    assert!(owners[place(input)].iter().all(|&owner| owner == input.index));
                }
            }
        }
    }
}
