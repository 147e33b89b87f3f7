//! The operators that move a constant's values about, and the bounds that slices of maps share with them.

use super::small;
use crate::onnx::call::{Call, Lowered, place, require};
use crate::onnx::constant::{Constant, check_axes};

/// The places that a slice takes along one axis.
pub(in crate::onnx) struct Cut {
    pub axis: usize,
    pub first: i64,
    step: i64,
    pub count: usize,
}

impl Cut {
    pub fn indices(&self) -> Vec<usize> {
        (0..self.count as i64).map(|index| (self.first + index * self.step) as usize).collect()
    }

    pub fn is_whole(&self, shape: &[usize]) -> bool {
        (self.first, self.step, self.count) == (0, 1, shape[self.axis])
    }

    pub(super) fn of(&self, x: &Constant) -> Lowered<Constant> {
        if self.is_whole(&x.shape) {
            return Ok(x.clone());
        }
        require(!x.values.is_empty(), "its input is empty")?;
        take(x, self.axis, &self.indices())
    }
}

/// From Slice's starts, ends, axes and steps.
pub(in crate::onnx) fn slices(
    shape: &[usize],
    [starts, ends, axes, steps]: [Option<Vec<i64>>; 4],
) -> Lowered<Vec<Cut>> {
    let (starts, ends) = starts.zip(ends).ok_or("its bounds must be constants")?;
    check_axes(starts.len())?;
    let mut cuts = Vec::<Cut>::new();
    for (index, (start, end)) in starts.into_iter().zip(ends).enumerate() {
        let nth = |list: &Option<Vec<i64>>, default| {
            list.as_ref().and_then(|list| list.get(index).copied()).unwrap_or(default)
        };
        let (axis, step) = (place(nth(&axes, index as i64), shape.len())?, nth(&steps, 1).clamp(-1 << 30, 1 << 30));
        require(step != 0, "its step is 0")?;
        require(cuts.iter().all(|cut| cut.axis != axis), "it cuts one axis twice")?;
        let (size, backwards) = (shape[axis].min(1 << 30) as i64, i64::from(step < 0));
        let bound = |bound: i64| (if bound < 0 { bound + size } else { bound }).clamp(-backwards, size - backwards);
        let span = (bound(end) - bound(start)) * step.signum();
        let count = (span.max(0) as usize).div_ceil(step.unsigned_abs() as usize);
        cuts.push(Cut { axis, first: bound(start), step, count });
    }
    Ok(cuts)
}

/// Split's parts, which are even unless `lengths` are given.
pub(in crate::onnx) fn split(call: &Call, shape: &[usize], lengths: Option<Vec<i64>>) -> Lowered<Vec<Cut>> {
    let (axis, parts) = (place(call.integer("axis", 0), shape.len())?, call.node.output.len().max(1));
    let (size, mut start) = (shape[axis].min(1 << 30), 0);
    let part = |length: i64| {
        let count = usize::try_from(length).unwrap_or(0).min(size - start);
        start += count;
        require(count > 0, "one of its parts is empty").map(|()| Cut {
            axis,
            first: (start - count) as i64,
            step: 1,
            count,
        })
    };
    lengths.unwrap_or_else(|| vec![size.div_ceil(parts) as i64; parts]).into_iter().take(parts).map(part).collect()
}

pub(in crate::onnx) fn broadcast_shape(a: &[usize], b: &[usize]) -> Lowered<Vec<usize>> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |axis| shape[axis]);
    let both = |axis| match (size(a, axis), size(b, axis)) {
        (size, 1) | (1, size) => Ok(size),
        (size, other) => require(size == other, &format!("the shapes {a:?} and {b:?} do not fit")).map(|()| size),
    };
    (0..rank).map(both).collect()
}

/// `shape` is one that `x` broadcasts to.
pub(super) fn expand(x: &Constant, shape: &[usize]) -> Lowered<Constant> {
    let mut wide = Constant { shape: [vec![1; shape.len() - x.shape.len()], x.shape.clone()].concat(), ..x.clone() };
    for (axis, &size) in shape.iter().enumerate() {
        if wide.shape[axis] != size {
            small(shape)?;
            wide = take(&wide, axis, &vec![0; size])?;
        }
    }
    Ok(wide)
}

pub(super) fn take(x: &Constant, axis: usize, indices: &[usize]) -> Lowered<Constant> {
    let mut shape = x.shape.clone();
    shape[axis] = indices.len();
    let is_empty = x.values.is_empty() || indices.is_empty();
    if is_empty || indices.len() > x.shape[axis] {
        small(&shape)?;
    }
    let mut values = Vec::new();
    if !is_empty {
        let inner: usize = x.shape[axis + 1..].iter().product();
        for block in x.values.chunks(x.shape[axis] * inner) {
            indices.iter().for_each(|index| values.extend(&block[index * inner..][..inner]));
        }
    }
    Ok(Constant { shape, values: values.into(), ..x.clone() })
}

pub(super) fn concat(parts: &[&Constant], axis: usize) -> Lowered<Constant> {
    let mut shape = parts[0].shape.clone();
    let is_alike = |part: &&Constant| {
        part.shape.len() == shape.len()
            && (0..shape.len()).all(|other| other == axis || part.shape[other] == shape[other])
    };
    require(parts.iter().all(is_alike), "its inputs differ in size")?;
    shape[axis] = parts.iter().fold(0, |size, part| part.shape[axis].saturating_add(size));
    small(&shape)?;
    let blocks: usize = shape[..axis].iter().product();
    let filled: Vec<_> = parts.iter().map(|part| &part.values).filter(|values| !values.is_empty()).collect();
    let mut values = Vec::new();
    for block in (0..blocks).take_while(|_| !filled.is_empty()) {
        filled.iter().for_each(|part| values.extend(&part[block * (part.len() / blocks)..][..part.len() / blocks]));
    }
    Ok(Constant { shape, values: values.into(), ..parts[0].clone() })
}

pub(super) fn transpose(x: &Constant, order: &[usize]) -> Lowered<Constant> {
    require(!x.values.is_empty(), "its input is empty")?;
    let offsets = order.iter().fold(vec![0], |outer, &axis| {
        let pitch: usize = x.shape[axis + 1..].iter().product();
        outer.into_iter().flat_map(|start: usize| (0..x.shape[axis]).map(move |index| start + index * pitch)).collect()
    });
    let shape = order.iter().map(|&axis| x.shape[axis]).collect();
    Ok(Constant { shape, values: offsets.into_iter().map(|offset| x.values[offset]).collect(), ..x.clone() })
}
