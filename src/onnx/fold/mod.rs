//! Evaluates nodes whose inputs are all constants, such as the arithmetic on shapes that exporters leave in.

mod indexing;

use rten_onnx::onnx::DataType;

pub(super) use self::indexing::{Cut, broadcast_shape, slices, split};
use self::indexing::{concat, expand, take, transpose};
use super::call::{Call, Lowered, permutation, place, require};
use super::constant::{Constant, check_axes, element_count, is_integer};
use super::reshape;

/// Enough to transpose the largest linear layer.
const MAX_VALUES: usize = 1 << 24;

/// Returns each of its outputs.
pub(super) fn fold(call: &Call, inputs: &[Option<&Constant>]) -> Lowered<Vec<Constant>> {
    let input =
        |index: usize| inputs.get(index).copied().flatten().ok_or_else(|| format!("its input {index} is missing"));
    // Earlier opsets have as attributes what later ones have as inputs.
    let list = |index, name| input(index).ok().map(Constant::as_integers).or(call.integers(name).map(Vec::from));
    let axis = || place(call.integer("axis", 0), input(0)?.shape.len());
    let each = |value: fn(f32) -> f32| {
        input(0).map(|x| Constant { values: x.values.iter().copied().map(value).collect(), ..x.clone() })
    };
    let pairwise = |combine: fn(f32, f32) -> f32| zip([input(0)?, input(1)?], |[a, b]| combine(a, b));
    let constant = match call.op.as_str() {
        "Constant" => literal(call)?,
        "Identity" => input(0)?.clone(),
        "Cast" if DataType(call.integer("to", 0) as i32) == DataType::BOOL => {
            Constant { is_integer: true, ..each(|x| (x != 0.0).into())? }
        }
        "Cast" if is_integer(DataType(call.integer("to", 0) as i32)) => {
            Constant { is_integer: true, ..each(f32::trunc)? }
        }
        "Cast" | "CastLike" => Constant { is_integer: input(1).is_ok_and(|like| like.is_integer), ..input(0)?.clone() },
        op if reshape::is_reshape(op) => {
            Constant { shape: reshape::reshaped(call, &input(0)?.shape, list(1, "axes"))?, ..input(0)?.clone() }
        }
        "ConstantOfShape" => {
            let fill = call.attribute("value").map_or(Ok(Constant::floats(vec![], &[0.0])), |_| literal(call))?;
            let shape = sizes(input(0)?)?;
            Constant { values: vec![fill.scalar()?; small(&shape)?].into(), shape, ..fill }
        }
        "Range" => {
            let [start, end, step] = [input(0)?.scalar()?, input(1)?.scalar()?, input(2)?.scalar()?];
            let count = small(&[((end - start) / step).ceil() as usize])?;
            let values = (0..count).map(|index| start + index as f32 * step).collect();
            Constant { shape: vec![count], values, ..input(0)?.clone() }
        }
        "Expand" => expand(input(0)?, &broadcast_shape(&input(0)?.shape, &sizes(input(1)?)?)?)?,
        "Tile" => {
            let (x, repeats) = (input(0)?, sizes(input(1)?)?);
            require(repeats.len() == x.shape.len(), "it needs a count for each axis")?;
            repeats.into_iter().enumerate().try_fold(x.clone(), |tiled, (axis, times)| {
                let size = x.shape[axis];
                take(&tiled, axis, &(0..size).cycle().take(small(&[size, times])?).collect::<Vec<_>>())
            })?
        }
        "Concat" => concat(&inputs.iter().copied().flatten().collect::<Vec<_>>(), axis()?)?,
        "Gather" => {
            let (x, indices, axis) = (input(0)?, input(1)?, axis()?);
            let places = indices.as_integers().into_iter().map(|index| place(index, x.shape[axis]));
            let shape = [&x.shape[..axis], &indices.shape, &x.shape[axis + 1..]].concat();
            check_axes(shape.len())?;
            Constant { shape, ..take(x, axis, &places.collect::<Lowered<Vec<_>>>()?)? }
        }
        "Slice" => {
            let bounds = [list(1, "starts"), list(2, "ends"), list(3, "axes"), list(4, "steps")];
            slices(&input(0)?.shape, bounds)?.iter().try_fold(input(0)?.clone(), |x, cut| cut.of(&x))?
        }
        "Split" => {
            let cuts = split(call, &input(0)?.shape, list(1, "split"))?;
            return cuts.iter().map(|cut| cut.of(input(0)?)).collect();
        }
        "Transpose" => transpose(input(0)?, &permutation(call, input(0)?.shape.len())?)?,
        "ReduceProd" if input(0)?.shape.len() == 1 => {
            let shape = vec![1; usize::from(call.integer("keepdims", 1) != 0)];
            Constant { shape, values: [input(0)?.values.iter().product()].into(), ..input(0)?.clone() }
        }
        "Neg" => each(|x| -x)?,
        "Abs" => each(f32::abs)?,
        "Sqrt" => each(f32::sqrt)?,
        "Reciprocal" => each(f32::recip)?,
        "Floor" => each(f32::floor)?,
        "Ceil" => each(f32::ceil)?,
        "Sigmoid" => each(|x| 1.0 / (1.0 + (-x).exp()))?,
        "Not" => each(|x| (x == 0.0).into())?,
        "Add" => pairwise(|a, b| a + b)?,
        "Sub" => pairwise(|a, b| a - b)?,
        "Mul" | "And" => pairwise(|a, b| a * b)?,
        "Div" if input(0)?.is_integer => pairwise(|a, b| (a / b).trunc())?,
        "Div" => pairwise(|a, b| a / b)?,
        "Mod" if call.integer("fmod", 0) == 0 => pairwise(|a, b| a - b * (a / b).floor())?,
        "Pow" => pairwise(f32::powf)?,
        "Max" if inputs.len() == 2 => pairwise(f32::max)?,
        "Min" if inputs.len() == 2 => pairwise(f32::min)?,
        "Equal" => pairwise(|a, b| (a == b).into())?,
        "Less" => pairwise(|a, b| (a < b).into())?,
        "Greater" => pairwise(|a, b| (a > b).into())?,
        "Where" => zip([input(1)?, input(2)?, input(0)?], |[a, b, choice]| if choice != 0.0 { a } else { b })?,
        _ => return Err("this operator is not supported on constants".into()),
    };
    Ok(vec![constant])
}

/// A constant that is a shape.
pub(super) fn sizes(list: &Constant) -> Lowered<Vec<usize>> {
    check_axes(list.values.len())?;
    Ok(list.values.iter().map(|&size| size as usize).collect())
}

/// The count of values in a shape. An empty axis must not let the others be of any size.
fn small(shape: &[usize]) -> Lowered<usize> {
    let filled: Vec<_> = shape.iter().map(|&size| size.max(1)).collect();
    let is_small = element_count(&filled).is_some_and(|count| count <= MAX_VALUES);
    require(is_small, &format!("it makes more than {MAX_VALUES} values")).map(|()| shape.iter().product())
}

fn literal(call: &Call) -> Lowered<Constant> {
    let attribute = call.node.attribute.first().ok_or("it has no value")?;
    Ok(match (attribute.name.as_deref(), &attribute.t) {
        (_, Some(tensor)) => Constant::read(tensor, None).map_err(|cause| format!("its value {cause}"))?,
        (Some("value_int"), _) => Constant::integers(vec![], [attribute.i.unwrap_or(0)]),
        (Some("value_ints"), _) => Constant::integers(vec![attribute.ints.len()], attribute.ints.iter().copied()),
        (Some("value_float"), _) => Constant::floats(vec![], &[attribute.f.unwrap_or(0.0)]),
        (Some("value_floats"), _) => Constant::floats(vec![attribute.floats.len()], &attribute.floats),
        _ => return Err("its value is not made of numbers".into()),
    })
}

/// The result has the type of the first operand.
fn zip<const N: usize>(operands: [&Constant; N], combine: impl Fn([f32; N]) -> f32) -> Lowered<Constant> {
    let shape = operands.iter().try_fold(Vec::new(), |shape, operand| broadcast_shape(&shape, &operand.shape))?;
    // A single number needs no copies, so it may meet a constant of any size.
    let widen =
        |operand: &Constant| if operand.values.len() == 1 { Ok(operand.clone()) } else { expand(operand, &shape) };
    let wide = operands.into_iter().map(widen).collect::<Lowered<Vec<_>>>()?;
    let at = |index: usize| combine(std::array::from_fn(|side| wide[side].values[index % wide[side].values.len()]));
    let values = (0..element_count(&shape).unwrap_or(0)).map(at).collect();
    Ok(Constant { shape, values, is_integer: operands[0].is_integer })
}
