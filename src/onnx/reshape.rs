//! The operators that give a tensor another shape and leave its values alone.

use super::call::{Call, Lowered, place, require};
use super::constant::{check_axes, element_count};

pub(super) fn is_reshape(op: &str) -> bool {
    matches!(op, "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze")
}

/// `argument` is Reshape's shape, or the axes.
pub(super) fn reshaped(call: &Call, shape: &[usize], argument: Option<Vec<i64>>) -> Lowered<Vec<usize>> {
    check_axes(argument.as_ref().map_or(0, Vec::len))?;
    let count = |sizes: &[usize]| element_count(sizes).ok_or("its shape is too large");
    let places = |rank| argument.iter().flatten().map(|&axis| place(axis, rank)).collect::<Lowered<Vec<_>>>();
    let new = match call.op.as_str() {
        "Flatten" => {
            let axis = call.integer("axis", 1);
            let (outer, inner) = shape.split_at(place(axis, shape.len() + usize::from(axis >= 0))?);
            vec![count(outer)?, count(inner)?]
        }
        "Squeeze" => {
            let axes = places(shape.len())?;
            let is_kept = |&axis: &usize| if argument.is_some() { !axes.contains(&axis) } else { shape[axis] != 1 };
            (0..shape.len()).filter(is_kept).map(|axis| shape[axis]).collect()
        }
        "Unsqueeze" => {
            let rank = shape.len() + argument.iter().flatten().count();
            let (axes, mut sizes) = (places(rank)?, shape.iter().copied());
            (0..rank).map(|axis| if axes.contains(&axis) { 1 } else { sizes.next().unwrap_or(1) }).collect()
        }
        _ => {
            let wanted = argument.ok_or("it has no shape")?;
            let size_of = |(axis, &size): (usize, &i64)| match size {
                0 => shape.get(axis).copied().unwrap_or(0),
                _ => size.max(1) as usize,
            };
            let mut new: Vec<_> = wanted.iter().enumerate().map(size_of).collect();
            if let Some(open) = wanted.iter().position(|&size| size < 0) {
                new[open] = count(shape)? / count(&new)?.max(1);
            }
            new
        }
    };
    check_axes(new.len())?;
    require(count(&new)? == count(shape)?, &format!("it cannot turn {shape:?} into {new:?}")).map(|()| new)
}
