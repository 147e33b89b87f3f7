//! Turns some of a plan's layers into 8-bit ones. Only this decides where values are rounded, so both back ends agree.

use super::{Levels, Operator, Plan, Step, Value};
use crate::model::Ranges;

/// A GPU loads so many channels of an 8-bit map at once.
const CHANNELS_IN_A_LOAD: usize = 16;
/// With fewer output channels, or fewer products in each, rounding costs more than it saves.
const LEAST_SIDE: usize = 64;
/// No sum of so many products overflows.
const MOST_DEPTH: usize = i32::MAX as usize / (255 * 127);

impl Plan {
    /// The name under which a value's range is stored. The image has none.
    pub fn name_of(&self, value: Value) -> Option<&str> {
        value.index.checked_sub(1).map(|writer| self.steps[writer].node.as_str())
    }

    fn levels_of(&self, value: Value, ranges: &Ranges) -> Option<Levels> {
        ranges.maps.get(self.name_of(value)?).copied().map(Levels::spanning)
    }

    /// The maps that a step's filters read, if its kind and size suit 8 bits.
    pub fn maps_to_round(&self, step: usize) -> Option<&[Value]> {
        let step @ Step { operator: Operator::Conv(conv), output, .. } = &self.steps[step] else { return None };
        let (maps, channels) = (&step.inputs[..conv.filters.len()], output.shape.channels);
        let suits = conv.adapters.is_none()
            && conv.filters.iter().all(|filter| filter.groups == 1)
            && maps.iter().all(|map| map.shape.channels.is_multiple_of(CHANNELS_IN_A_LOAD))
            && (LEAST_SIDE..=MOST_DEPTH).contains(&(step.weights() / channels))
            && channels >= LEAST_SIDE
            && output.shape.pixels() > 1;
        suits.then_some(maps)
    }

    /// Whether a step could run in 8 bits with these ranges. Padding reads as the byte 0, so that must stand for zero.
    pub fn can_round(&self, step: usize, ranges: &Ranges) -> bool {
        let (Some(maps), Some(conv)) = (self.maps_to_round(step), self.steps[step].conv()) else { return false };
        maps.iter().zip(&conv.filters).all(|(&map, filter)| {
            self.levels_of(map, ranges).is_some_and(|levels| levels.zero == 0 || !filter.window.is_padded())
        })
    }

    /// The plan with the layers that `ranges` names in 8 bits. It must not be routed yet.
    ///
    /// A map that only such layers read is stored in 8 bits, if its step can write them. Any other is stored in float,
    /// and filters read a rounded copy.
    pub fn in_8_bits(&self, ranges: &Ranges) -> Self {
        let is_chosen = |step: usize| ranges.layers.contains(&self.steps[step].node) && self.can_round(step, ranges);
        let is_integer: Vec<_> = (0..self.steps.len()).map(is_chosen).collect();
        let filters_of = |step: usize| self.maps_to_round(step).filter(|_| is_integer[step]).unwrap_or_default();
        let (mut is_filtered, mut is_read_in_float) = ([false].repeat(self.steps.len() + 1), self.outputs.clone());
        for (index, step) in self.steps.iter().enumerate() {
            filters_of(index).iter().for_each(|map| is_filtered[map.index] = true);
            is_read_in_float.extend(step.inputs.iter().filter(|_| !is_integer[index]));
        }

        // What each value has become, and its 8-bit form once it has one.
        let (mut steps, mut stored, mut rounded) = (Vec::<Step>::new(), vec![self.image], vec![None]);
        for (index, step) in self.steps.iter().enumerate() {
            let mut inputs: Vec<_> = step.inputs.iter().map(|input| stored[input.index]).collect();
            for (input, &map) in inputs.iter_mut().zip(filters_of(index)) {
                *input = *rounded[map.index].get_or_insert_with(|| {
                    let output = Value { index: steps.len() + 1, levels: self.levels_of(map, ranges), ..map };
                    let (node, inputs) = (self.steps[map.index - 1].node.clone(), vec![*input]);
                    steps.push(Step { node, operator: Operator::Round, inputs, output, repeats: None });
                    output
                });
            }
            let operator = match step.operator.clone() {
                Operator::Conv(conv) if is_integer[index] => Operator::IntegerConv(conv),
                other => other,
            };
            let rounds = operator.can_round() && is_filtered[index + 1] && !is_read_in_float.contains(&step.output);
            let levels = self.levels_of(step.output, ranges).filter(|_| rounds);
            let output = Value { index: steps.len() + 1, levels, ..step.output };
            steps.push(Step { node: step.node.clone(), operator, inputs, output, repeats: None });
            stored.push(output);
            rounded.push(levels.map(|_| output));
        }
        Self { image: self.image, steps, outputs: self.outputs.iter().map(|output| stored[output.index]).collect() }
    }

    /// Ranges that suit the built-in networks with random weights, for every layer that can take 8 bits.
    pub fn guessed_ranges(&self) -> Ranges {
        let range_of = |step: &Step| {
            let is_rectified = step.conv().is_some_and(|conv| conv.is_rectified());
            [if is_rectified || matches!(step.operator, Operator::MaxPool(_)) { 0.0 } else { -4.0 }, 5.0]
        };
        Ranges {
            maps: self.steps.iter().map(|step| (step.node.clone(), range_of(step))).collect(),
            layers: self.steps.iter().map(|step| step.node.clone()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::internal::synthetic;

    fn resnet() -> Plan {
        Plan::new(synthetic::resnet("test", 64, [2, 1, 1, 1], (32, 32)).nodes())
    }

    fn count(plan: &Plan, operator: &str) -> usize {
        plan.steps.iter().filter(|step| step.operator.name() == operator).count()
    }

    #[test]
    fn a_resnet_stays_in_8_bits_between_its_stem_and_its_modules() {
        let float = resnet();
        let plan = float.in_8_bits(&float.guessed_ranges());
        assert_eq!([count(&plan, "conv"), count(&plan, "round")], [1, 0]);
        let modules = plan.steps.iter().filter(|step| matches!(step.operator, Operator::Csbn(_)));
        assert!(modules.map(|step| step.inputs[0]).all(|map| map.levels.is_none()));
    }

    #[test]
    fn with_any_choice_of_layers_each_step_reads_a_form_that_it_takes() {
        let (float, mut random) = (resnet(), fastrand::Rng::with_seed(0));
        for _ in 0..50 {
            let mut ranges = float.guessed_ranges();
            ranges.layers.retain(|_| random.u8(..4) > 0);
            ranges.maps.retain(|_, _| random.u8(..8) > 0);
            ranges.maps.values_mut().for_each(|[low, _]| *low -= f32::from(random.u8(..8) == 0));
            let plan = float.in_8_bits(&ranges);
            assert_eq!(plan.steps.len() - count(&plan, "round"), float.steps.len());
            for step in &plan.steps {
                assert!(step.inputs.iter().all(|it| *it == plan.image || plan.steps[it.index - 1].output == *it));
                let filters = step.conv().filter(|_| step.is_integer()).map(|conv| &conv.filters);
                assert!(filters.is_some() || step.inputs.iter().all(|input| input.levels.is_none()));
                for (filter, input) in filters.into_iter().flatten().zip(&step.inputs) {
                    assert!(input.levels.unwrap().zero == 0 || !filter.window.is_padded());
                    assert!(ranges.layers.contains(&step.node));
                }
            }
        }
    }
}
