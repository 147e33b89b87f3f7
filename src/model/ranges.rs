//! What 8-bit inference adds to a model file: one metadata key, which earlier engines ignore.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Model;
use super::graph::Node;
use crate::container::Container;
use crate::error::{FormatError, Result};

const KEY: &str = "ranges";
/// A GPU's float layers overflow beyond this, and rounding would hide that.
pub(crate) const LARGEST_VALUE: f32 = half::f16::MAX.to_f32_const();

/// Both are by the names of the graph's nodes.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ranges {
    /// The least and the greatest value that each map was seen to hold.
    pub maps: BTreeMap<String, [f32; 2]>,
    /// The layers that may run in 8 bits.
    pub layers: BTreeSet<String>,
}

pub(super) fn read(container: &Container, nodes: &[Node]) -> Result<Option<Ranges>, FormatError> {
    let Some(ranges) = container.optional_json::<Ranges>(KEY)? else { return Ok(None) };
    let names: BTreeSet<_> = nodes.iter().map(|node| &node.name).collect();
    let is_sound = |&[low, high]: &[f32; 2]| -LARGEST_VALUE <= low && low <= high && high <= LARGEST_VALUE;
    let cause = if let Some(name) = ranges.maps.keys().chain(&ranges.layers).find(|name| !names.contains(name)) {
        format!("the graph has no node called {name:?}")
    } else if let Some((name, range)) = ranges.maps.iter().find(|(_, range)| !is_sound(range)) {
        format!("{name:?} has {range:?}, which is not a rising range within ±{LARGEST_VALUE}")
    } else {
        return Ok(Some(ranges));
    };
    Err(FormatError::Metadata { key: KEY, cause })
}

impl Model {
    /// Whether it has been [quantised](crate::Quantisation), and so can run in [8 bits](crate::Precision).
    pub fn is_quantised(&self) -> bool {
        self.ranges().is_some()
    }

    /// The names of the layers that run in 8 bits when the model does.
    pub fn quantised_layers(&self) -> impl Iterator<Item = &str> {
        self.ranges().into_iter().flat_map(|ranges| &ranges.layers).map(String::as_str)
    }

    pub(crate) fn ranges(&self) -> Option<&Ranges> {
        self.0.ranges.as_ref()
    }

    /// A copy with these in place of any that it has.
    pub(crate) fn with_ranges(&self, ranges: &Ranges) -> Result<Self> {
        let mut metadata = self.0.container.metadata();
        metadata.insert(KEY.into(), serde_json::to_string(ranges).expect("strings and numbers always make JSON"));
        Self::adapted(self.0.tensors().collect(), metadata)
    }
}
