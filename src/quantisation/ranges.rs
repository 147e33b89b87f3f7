//! Measures the ranges of the maps that 8-bit layers would read.

use std::collections::BTreeMap;

use crate::engine::{Device, EngineOptions, Executor};
use crate::error::{Error, Result};
use crate::model::{LARGEST_VALUE, Model, Ranges};
use crate::pixels::Crop;
use crate::plan::{Plan, Value};

/// Every map of so many crops is in memory at once.
const CROPS_AT_ONCE: usize = 4;

/// Runs the float network, and shows its maps. It takes the CPU, so that ranges do not depend on the device.
pub(super) struct Watcher<'a> {
    plan: &'a Plan,
    maps: Vec<Value>,
    executor: Executor,
}

impl<'a> Watcher<'a> {
    pub fn new(model: &Model, plan: &'a Plan, options: &EngineOptions) -> Result<Self> {
        let read = (0..plan.steps.len()).filter_map(|step| plan.maps_to_round(step)).flatten();
        let maps: Vec<_> = read.map(|&map| (map.index, map)).collect::<BTreeMap<_, _>>().into_values().collect();
        let showing = Plan { outputs: [&maps[..], &plan.outputs].concat(), ..plan.clone() };
        Ok(Self { plan, maps, executor: Executor::new(model, &showing, &options.clone().device(Device::Cpu))? })
    }

    /// Gives `look` the name and the values of each map of each crop.
    fn watch(&mut self, crops: &[Crop], mut look: impl FnMut(&str, &[f32])) -> Result<()> {
        for crops in crops.chunks(CROPS_AT_ONCE) {
            for mut result in self.executor.run(crops)?.chunks(self.executor.output_len) {
                for &map in &self.maps {
                    let values = result.split_off(..map.shape.len()).unwrap_or_default();
                    look(self.plan.name_of(map).unwrap_or_default(), values);
                }
            }
        }
        Ok(())
    }

    /// With every layer that they let run in 8 bits.
    pub fn ranges(&mut self, crops: &[Crop]) -> Result<Ranges> {
        let (mut ranges, mut overflowed) = (Ranges::default(), None);
        self.watch(crops, |name, values| {
            let range = ranges.maps.entry(name.into()).or_default();
            let (lowest, highest, is_sound) = extremes(values);
            *range = [range[0].min(lowest), range[1].max(highest)];
            if !is_sound {
                overflowed.get_or_insert_with(|| name.to_owned());
            }
        })?;
        if let Some(name) = overflowed {
            return Err(Error::InvalidInput(format!(
                "the network's values pass ±{LARGEST_VALUE} at {name:?}, which is too wide a range for 8 bits"
            )));
        }
        let layers = (0..self.plan.steps.len()).filter(|&step| self.plan.can_round(step, &ranges));
        Ok(Ranges { layers: layers.map(|step| self.plan.steps[step].node.clone()).collect(), ..ranges })
    }

    /// The share of the maps' values that lie outside their ranges.
    pub fn clipped_share(&mut self, ranges: &Ranges, crops: &[Crop]) -> Result<f64> {
        let (mut clipped, mut all) = (0, 0);
        self.watch(crops, |name, values| {
            let [low, high] = ranges.maps[name];
            clipped += values.iter().filter(|&value| !(low..=high).contains(value)).count();
            all += values.len();
        })?;
        Ok(clipped as f64 / all.max(1) as f64)
    }
}

/// The lowest value and the highest, and whether all are numbers that fp16 holds. Independent lanes let it vectorise.
fn extremes(values: &[f32]) -> (f32, f32, bool) {
    let (mut low, mut high, mut is_sound) = ([0.0; 8], [0.0; 8], [true; 8]);
    for chunk in values.as_chunks::<8>().0 {
        for (lane, &value) in chunk.iter().enumerate() {
            low[lane] = if value < low[lane] { value } else { low[lane] };
            high[lane] = if value > high[lane] { value } else { high[lane] };
            is_sound[lane] &= value.abs() <= LARGEST_VALUE;
        }
    }
    (low.into_iter().fold(0.0, f32::min), high.into_iter().fold(0.0, f32::max), !is_sound.contains(&false))
}
