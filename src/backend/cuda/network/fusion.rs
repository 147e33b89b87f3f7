//! Finds neighbouring steps that one kernel can run, so that what passes between them stays on the chip.

use crate::backend::cuda::context::{CodePath, Context, Variants};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::integer;
use crate::backend::cuda::kernels::interface::MAX_STREAMS;
use crate::backend::cuda::kernels::maps::{pool, rescale};
use crate::backend::cuda::kernels::products::{Rectified, bottleneck, cin_conv, separable, stem};
use crate::model::graph::{Gate, Pooling, Window};
use crate::plan::{Operator, Plan, Step, Value};

pub(super) struct Fused {
    pub steps: usize,
    pub name: &'static str,
    pub variants: Variants,
    pub stored_at_even_pixels: Option<Value>,
    /// Whether its steps give the same bits when they run apart. Only then may the choice depend on the batch.
    pub is_exact: bool,
}

pub(super) fn starting_at(context: &mut Context, plan: &Plan, first: usize) -> Result<Option<Fused>> {
    let [step, next, ..] = &plan.steps[first..] else { return Ok(None) };
    let is_read_by_next_alone = next.inputs[0] == step.output && !plan.is_needed_after(step.output, first + 2);
    let fused =
        |steps, name, variants| Ok(Some(Fused { steps, name, variants, stored_at_even_pixels: None, is_exact: false }));
    // Hopper's float chains take K in another order than its convolutions.
    let is_integer = next.is_integer();
    let is_exact = is_integer || context.code_path != CodePath::Hopper;

    if let Some(conv) = Rectified::of(step).filter(|conv| conv.has_no_shortcut() && is_read_by_next_alone) {
        if let Operator::MaxPool(window) = next.operator
            && !step.is_integer()
            && stem::suits(conv, window)
        {
            return fused(2, "conv+max_pool", stem::with_pool(context, conv, window, next.output)?);
        }
        // An 8-bit layer that follows directly has an 8-bit input, so `conv` is in 8 bits too.
        let tiles = |widening| match is_integer {
            true => integer::bottleneck_tiles(conv, widening),
            false => bottleneck::tiles(context, conv, widening).filter(|_| !step.is_integer()),
        };
        if let Some(widening) = Rectified::pointwise_after(step, Some(next))
            && let Some(family) = tiles(widening)
        {
            let is_alike = |last: &Step| last.is_integer() == is_integer && last.output.levels.is_some() == is_integer;
            let narrowing = Rectified::pointwise_after(next, plan.steps.get(first + 2))
                .filter(|last| last.has_no_shortcut() && last.channels() == conv.channels() && is_alike(last.step));
            let (steps, name) = match (narrowing, is_integer) {
                (Some(_), false) => (3, "conv+conv+conv"),
                (None, false) => (2, "conv+conv"),
                (Some(_), true) => (3, "integer_conv+conv+conv"),
                (None, true) => (2, "integer_conv+conv"),
            };
            let prepare = if is_integer { integer::bottleneck } else { bottleneck::prepare };
            let variants = prepare(context, family, conv, widening, narrowing)?;
            return Ok(Some(Fused { steps, name, variants, stored_at_even_pixels: None, is_exact }));
        }
    }
    if let (Operator::Conv(conv), Operator::Depthwise(depthwise)) = (&step.operator, &next.operator)
        && is_read_by_next_alone
        && separable::suits(conv, step, depthwise, next)
    {
        return fused(2, "conv+depthwise", separable::prepare(context, conv, step, depthwise)?);
    }
    if let gates @ [_, _, ..] = &summed_gates(plan, first)[..] {
        return fused(2 * gates.len(), "gates+sum", rescale::gated_sum(context, gates, next.output.shape)?);
    }
    if let Operator::Cin = step.operator {
        if let Operator::Pool { pooling: Pooling::Gem { exponent }, as_vector } = next.operator
            && is_read_by_next_alone
        {
            return fused(2, "cin+gem", pool::cin_gem(exponent, as_vector, step.output.shape));
        }
        if let Some(conv) = Rectified::pointwise_after(step, Some(next)).filter(Rectified::has_no_shortcut)
            && let Some(family) =
                if is_integer { integer::cin_conv_tiles(conv) } else { cin_conv::tiles(context, conv) }
        {
            let stored_at_even_pixels = is_read_at_even_pixels(plan, first).then_some(step.output);
            let prepare = if is_integer { integer::cin_conv } else { cin_conv::prepare };
            let variants = prepare(context, family, conv, stored_at_even_pixels.is_some())?;
            let name = if is_integer { "cin+integer_conv" } else { "cin+conv" };
            return Ok(Some(Fused { steps: 2, name, variants, stored_at_even_pixels, is_exact }));
        }
    }
    Ok(None)
}

/// The gates from `first` on, while each one's rescale adds to the sum before it and nothing else reads that sum.
fn summed_gates(plan: &Plan, first: usize) -> Vec<&Gate> {
    let pairs = (first..).step_by(2).zip(plan.steps[first..].as_chunks().0).take(MAX_STREAMS);
    let gates = pairs.map_while(|(index, [gate, rescale])| {
        let (Operator::Gate(measure), Operator::Rescale(None)) = (&gate.operator, &rescale.operator) else {
            return None;
        };
        let adds_to_the_sum = || {
            let sum = plan.steps[index - 1].output;
            rescale.inputs.get(2) == Some(&sum) && gate.inputs[0] != sum && !plan.is_needed_after(sum, index + 2)
        };
        (index == first || adds_to_the_sum()).then_some(measure)
    });
    gates.collect()
}

/// Whether, once the next step has run, only 1×1 filters of stride 2 read a step's output.
fn is_read_at_even_pixels(plan: &Plan, step: usize) -> bool {
    let value = plan.steps[step].output;
    let skips_odd_pixels = |reader: &Step, input: usize| {
        let Some(conv) = reader.conv() else { return false };
        conv.filters.get(input).is_some_and(|filter| filter.window == Window::square(1, 2, 0))
    };
    let is_satisfied = |reader: &Step| {
        (0..reader.inputs.len()).all(|input| reader.inputs[input] != value || skips_odd_pixels(reader, input))
    };
    !plan.outputs.contains(&value) && plan.steps[step + 2..].iter().all(is_satisfied)
}
