//! Finds which value of a constant meets each value of a map, as ONNX broadcasts it.

use super::Map;
use crate::onnx::budget::Budget;
use crate::onnx::call::{Lowered, require};
use crate::onnx::constant::Constant;
use crate::onnx::layout::{Role, Run};

/// The runs along which a constant changes, each with how far a step along it moves in the constant.
struct Steps(Vec<(Run, usize)>);

impl Steps {
    fn only_along(&self, roles: &[Role]) -> bool {
        self.0.iter().all(|(run, _)| roles.contains(&run.role))
    }

    fn offset(&self, role: Role, place: usize) -> usize {
        let steps = self.0.iter().filter(|(run, _)| run.role == role);
        steps.map(|(run, pitch)| place / run.stride % run.size * pitch).sum()
    }
}

impl Map {
    fn steps(&self, constant: &Constant) -> Lowered<Steps> {
        let layout = self.layout.of_rank(constant.shape.len());
        let (sizes, mut steps, mut pitch) = (layout.sizes(), Vec::new(), 1);
        for ((&size, &own), axis) in constant.shape.iter().rev().zip(sizes.iter().rev()).zip(layout.axes.iter().rev()) {
            let fits = !constant.values.is_empty() && (size == 1 || size == own);
            require(fits, &format!("its constant {:?} does not fit a map of {sizes:?}", constant.shape))?;
            for &run in axis.iter().rev().filter(|_| size > 1) {
                let repeats = |block: &[f32]| block[pitch..].iter().zip(block).all(|(a, b)| a.to_bits() == b.to_bits());
                if !constant.values.chunks(pitch * run.size).all(repeats) {
                    steps.push((run, pitch));
                }
                pitch *= run.size;
            }
        }
        Ok(Steps(steps))
    }

    pub(super) fn per_channel(&self, constant: &Constant) -> Lowered<Vec<f32>> {
        let steps = self.steps(constant)?;
        require(steps.only_along(&[Role::Channel]), "its constant must be one number, or one for each channel")?;
        Ok((0..self.shape.channels).map(|channel| constant.values[steps.offset(Role::Channel, channel)]).collect())
    }

    /// As `[pixels][channels]`.
    pub(super) fn per_value(&self, constant: &Constant, budget: &mut Budget) -> Lowered<Vec<f32>> {
        let steps = self.steps(constant)?;
        require(steps.only_along(&[Role::Pixel, Role::Channel]), "its constant differs from image to image")?;
        budget.spend(self.shape.len())?;
        let channels: Vec<_> = (0..self.shape.channels).map(|channel| steps.offset(Role::Channel, channel)).collect();
        let pixels = (0..self.shape.pixels()).map(|pixel| steps.offset(Role::Pixel, pixel));
        Ok(pixels.flat_map(|pixel| channels.iter().map(move |channel| constant.values[pixel + channel])).collect())
    }

    /// A list with one value for each place of axis 1, which is where ONNX's norms have their channels.
    pub(super) fn along_second_axis(&self, list: &Constant) -> Lowered<Vec<f32>> {
        require(self.layout.sizes().get(1) == Some(&list.values.len()), "it needs one value for each channel")?;
        let shape = [vec![list.values.len()], vec![1; self.layout.rank() - 2]].concat();
        self.per_channel(&Constant { shape, ..list.clone() })
    }
}
