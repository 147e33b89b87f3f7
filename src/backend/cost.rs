//! A rough reckoning of a plan's time, which decides whether a device gains by 8 bits.

use super::cpu::{self, Isa};
use crate::plan::{Plan, Step, Value};

/// 8 bits cost some accuracy, so they must save at least this share of the time.
const LEAST_SAVING: f64 = 0.15;

/// Times are counted in float operations of a plain matrix product.
#[derive(Clone, Copy)]
pub(crate) struct Costs {
    /// How many times as fast an 8-bit product is.
    integer_speed: f64,
    /// The same for a float layer that has a shortcut in its arithmetic.
    float_speed: fn(&Step) -> f64,
    float_bytes: usize,
    /// Of reading or writing a byte of a map.
    byte: f64,
}

impl Costs {
    /// From the peak figures of a T4, an Orin and an H100, which are alike in these ratios.
    pub const GPU: Self = Self { integer_speed: 2.0, float_speed: |_| 1.0, float_bytes: 2, byte: 200.0 };

    pub fn cpu(isa: Isa) -> Self {
        Self { integer_speed: isa.integer_speed(), float_speed: cpu::float_speed, float_bytes: 4, byte: 2.0 }
    }

    pub fn favour(self, integer: &Plan, float: &Plan) -> bool {
        self.of(integer) <= (1.0 - LEAST_SAVING) * self.of(float)
    }

    fn of(self, plan: &Plan) -> f64 {
        let bytes_of = |value: &Value| value.shape.len() * value.number_bytes(self.float_bytes);
        let of_step = |step: &Step| {
            let speed = if step.is_integer() { self.integer_speed } else { (self.float_speed)(step) };
            let bytes: usize = step.inputs.iter().chain([&step.output]).map(bytes_of).sum();
            step.flops() as f64 / speed + bytes as f64 * self.byte
        };
        plan.steps.iter().map(of_step).sum()
    }
}
