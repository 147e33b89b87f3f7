//! Eight channels at a time, in safe code that the compiler turns into vector instructions.

use std::ops::{Add, Mul, Sub};

use bytemuck::{Pod, Zeroable};

use super::isa::at_least;
pub(super) use super::vector::LANES;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Lanes(pub [f32; LANES]);

impl Lanes {
    #[inline(always)]
    pub fn at_least(self, floor: f32) -> Self {
        self.combine(Self([floor; LANES]), at_least)
    }

    #[inline(always)]
    pub fn load(source: &[f32]) -> Self {
        let mut lanes = Self::default();
        lanes.0.copy_from_slice(&source[..LANES]);
        lanes
    }

    #[inline(always)]
    pub fn store(self, target: &mut [f32]) {
        target[..LANES].copy_from_slice(&self.0);
    }

    #[inline(always)]
    pub fn combine(mut self, other: Self, operation: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..LANES {
            self.0[lane] = operation(self.0[lane], other.0[lane]);
        }
        self
    }
}

impl Add for Lanes {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.combine(other, Add::add)
    }
}

impl Sub for Lanes {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.combine(other, Sub::sub)
    }
}

impl Mul<f32> for Lanes {
    type Output = Self;

    #[inline(always)]
    fn mul(self, factor: f32) -> Self {
        self.combine(Self([factor; LANES]), Mul::mul)
    }
}

impl Mul for Lanes {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        self.combine(other, Mul::mul)
    }
}
