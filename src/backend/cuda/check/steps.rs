//! Compares one pass on the GPU with its steps on the CPU. Both start from what the GPU holds, so errors cannot pile up.

use std::collections::HashMap;

use half::f16;

use crate::backend::cpu::{CpuOperator, Isa};
use crate::backend::cuda::context::{Address, Context, Launch};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::products::Cells;
use crate::backend::cuda::network::{Pass, number_bytes};
use crate::model::InputSpec;
use crate::pixels::Crop;
use crate::plan::{Operator, Plan, Value};

/// A few roundings to fp16, beside the value and the typical one.
const TOLERANCE: f32 = 4e-3;
/// A value near the border between two levels may fall either way, and so may those that a fused step sums.
const LEVELS_APART: f32 = 2.01;
const LEAST_TYPICAL: f32 = 0.01;
/// How many times the largest effect of a jitter a difference may be. Real rounding is another draw of the same noise.
const JITTER_ALLOWANCE: f32 = 6.0;
/// From here on, rounding decides whether fp16 overflows.
const NEARLY_OVERFLOWING: f32 = 60_000.0;

/// One image's values by their index.
type Values = HashMap<usize, Vec<f32>>;

/// What a pass should leave for one image.
pub(super) struct Expected {
    outputs: Vec<Value>,
    values: Values,
    /// The same from inputs that were moved by as much as rounding moves them. It shows how far sums that cancel, or a
    /// norm of nearly equal values, amplify the rounding of weights.
    jittered: Option<Values>,
    stored_at_even_pixels: Option<Value>,
    pub overflows: bool,
}

impl Expected {
    pub fn resized(plan: &Plan, input: &InputSpec, crop: &Crop) -> Self {
        let (scale, shift) = input.scale_and_shift();
        let levels = input.resized(crop).into_iter().enumerate();
        let image = levels.map(|(index, level)| f32::from(level) * scale[index % 3] + shift[index % 3]).collect();
        let values = Values::from([(plan.image.index, image)]);
        Self { outputs: vec![plan.image], values, jittered: None, stored_at_even_pixels: None, overflows: false }
    }

    /// With values that are small and finite in place of those that overflowed.
    pub fn tamed(mut self) -> Self {
        let tame = |value: &mut f32| *value = if value.is_nan() { 0.0 } else { value.clamp(-8.0, 8.0) };
        self.values.values_mut().flatten().for_each(tame);
        self
    }

    fn difference(&self, value: Value, found: &[f32]) -> Option<String> {
        let (shape, expected) = (value.shape, &self.values[&value.index]);
        let jittered = self.jittered.as_ref().map_or(expected, |jittered| &jittered[&value.index]);
        let is_stored = |index: usize| {
            let pixel = index / shape.channels;
            self.stored_at_even_pixels != Some(value) || ((pixel / shape.width) | (pixel % shape.width)) & 1 == 0
        };
        // A table's rows each have their own scale.
        let row_len = if value.is_feature_map { shape.len() } else { shape.channels };
        let index = (0..shape.len()).step_by(row_len).find_map(|start| {
            let row = start..start + row_len;
            let typical = (expected[row.clone()].iter().map(|x| x * x).sum::<f32>() / row_len as f32).sqrt();
            let jitter = row.clone().map(|i| (jittered[i] - expected[i]).abs()).fold(0.0, f32::max);
            let of_levels = value.levels.map_or(0.0, |levels| LEVELS_APART * levels.step);
            let slack = TOLERANCE * typical.max(LEAST_TYPICAL) + JITTER_ALLOWANCE * jitter + of_levels;
            let is_close = |i: usize| (found[i] - expected[i]).abs() <= TOLERANCE * expected[i].abs() + slack;
            row.clone().find(|&i| is_stored(i) && !(is_close(i) && expected[i].is_finite()))
        })?;
        let size = format!("{}x{}x{}", shape.height, shape.width, shape.channels);
        Some(format!("value {index} of {size} is {}, not {}", found[index], expected[index]))
    }
}

/// A plan's values on the GPU.
pub(super) struct Held<'a> {
    context: &'a Context,
    plan: &'a Plan,
    batch: usize,
    address_of: &'a dyn Fn(Value) -> Address,
    cells: Cells,
}

impl<'a> Held<'a> {
    /// # Safety
    /// Each value must have room for `batch` images at its address, and launches that are run must stay within those.
    pub unsafe fn new(
        context: &'a Context,
        plan: &'a Plan,
        batch: usize,
        address_of: &'a dyn Fn(Value) -> Address,
    ) -> Result<Self> {
        Ok(Self { context, plan, batch, address_of, cells: Cells::of_image(plan)? })
    }

    /// Where one image's share of a value starts, and how many numbers it has.
    fn place(&self, value: Value, image: usize) -> (Address, usize) {
        let len = if value.is_image() { self.cells.len(value.shape.height) } else { value.shape.len() };
        ((self.address_of)(value) + (image * len * number_bytes(value)) as Address, len)
    }

    pub fn read(&self, value: Value, image: usize) -> Result<Vec<f32>> {
        let (address, len) = self.place(value, image);
        if let Some(levels) = value.levels {
            // SAFETY: the promise made to `new`.
            return Ok(levels.values(&unsafe { self.context.read(address, len) }?));
        }
        if !value.is_feature_map {
            // SAFETY: as above.
            return unsafe { self.context.read(address, len) };
        }
        // SAFETY: as above.
        let halves: Vec<f16> = unsafe { self.context.read(address, len) }?;
        if value.is_image() {
            return Ok(self.cells.places(value.shape).map(|place| halves[place].to_f32()).collect());
        }
        Ok(halves.into_iter().map(f32::from).collect())
    }

    pub fn write(&self, value: Value, image: usize, values: &[f32]) -> Result<()> {
        let (address, len) = self.place(value, image);
        assert_eq!(values.len(), value.shape.len());
        if let Some(levels) = value.levels {
            // SAFETY: the promise made to `new`, and the assertion.
            return unsafe { self.context.write(address, &levels.round(values)) };
        }
        if !value.is_feature_map {
            // SAFETY: as above.
            return unsafe { self.context.write(address, values) };
        }
        let mut halves = vec![f16::ZERO; len];
        let places: Vec<_> =
            if value.is_image() { self.cells.places(value.shape).collect() } else { (0..len).collect() };
        places.into_iter().zip(values).for_each(|(place, &value)| halves[place] = f16::from_f32(value));
        // SAFETY: the promise made to `new`.
        unsafe { self.context.write(address, &halves) }
    }

    pub fn overwrite(&self, expected: &Expected, image: usize) -> Result<()> {
        expected.outputs.iter().try_for_each(|&output| self.write(output, image, &expected.values[&output.index]))
    }

    /// Runs one of a pass's launches, on outputs that hold NaN, or the highest level.
    pub fn run(&self, pass: &Pass, launch: &Launch) -> Result<()> {
        for step in &self.plan.steps[pass.steps.clone()] {
            let (address, len) = self.place(step.output, 0);
            // SAFETY: the promise made to `new`.
            unsafe { self.context.poison(address, self.batch * len * number_bytes(step.output)) }?;
        }
        // SAFETY: as above.
        unsafe { self.context.run(launch) }
    }

    /// Call it before the pass runs. `allows_for_amplification` is for weights that nobody chose to be well behaved.
    pub fn expect(
        &self,
        pass: &Pass,
        image: usize,
        domain_row: usize,
        allows_for_amplification: bool,
    ) -> Result<Expected> {
        let steps = &self.plan.steps[pass.steps.clone()];
        let (inputs, outputs): (Vec<_>, Vec<_>) =
            self.plan.boundary(pass.steps.clone()).partition(|value| value.index <= pass.steps.start);
        let inputs =
            inputs.iter().map(|&input| Ok((input.index, self.read(input, image)?))).collect::<Result<Values>>()?;
        let isa = Isa::choose()?;
        let operators: Vec<_> = steps.iter().map(|step| CpuOperator::new(step, isa)).collect();
        let run = |disturb: &mut dyn FnMut(Value, &[f32]) -> Vec<f32>| {
            let mut values = inputs.clone();
            for (step, operator) in steps.iter().zip(&operators) {
                let inputs: Vec<_> = step.inputs.iter().map(|&input| disturb(input, &values[&input.index])).collect();
                let mut output =
                    operator.values(step, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), domain_row);
                if step.output.is_feature_map && step.output.levels.is_none() {
                    output.iter_mut().for_each(|value| *value = f16::from_f32(*value).to_f32());
                }
                values.insert(step.output.index, output);
            }
            values
        };
        let (values, mut random) = (run(&mut |_, values| values.to_vec()), fastrand::Rng::with_seed(0));
        let mut jitter = |input: Value, values: &[f32]| {
            let is_route = input.index > 0 && matches!(self.plan.steps[input.index - 1].operator, Operator::Route(_));
            let reach = if is_route { 0.0 } else { f16::EPSILON.to_f32() };
            values.iter().map(|value| value * (1.0 + reach * (random.f32() - 0.5))).collect()
        };
        let overflows = steps.iter().any(|step| {
            let limit = if step.output.is_feature_map { NEARLY_OVERFLOWING } else { f32::MAX };
            !values[&step.output.index].iter().all(|value| value.abs() <= limit)
        });
        let jittered = allows_for_amplification.then(|| run(&mut jitter));
        Ok(Expected { outputs, values, jittered, stored_at_even_pixels: pass.stored_at_even_pixels, overflows })
    }

    /// The first value that is further from what was expected than rounding explains.
    pub fn difference(&self, expected: &Expected, image: usize) -> Result<Option<String>> {
        let of_output = |&output: &Value| self.read(output, image).map(|found| expected.difference(output, &found));
        expected.outputs.iter().find_map(|output| of_output(output).transpose()).transpose()
    }
}
