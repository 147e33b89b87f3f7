//! Grouped convolutions, whose groups are gathered into bands of channels that tensor cores can fill.

use crate::model::graph::{Filter, Shape};
use crate::plan::{Conv, Step, Value};

/// The convolution and its step as if the input were one band wide, if its groups fit bands. No tile may then be wider.
pub(super) fn banded(conv: &Conv, step: &Step) -> Option<(Conv, Step)> {
    let ([filter], input) = (&conv.filters[..], step.inputs[0]) else { return None };
    let band = Value { shape: Shape { channels: Filter::BAND, ..input.shape }, ..input };
    filter.is_banded().then(|| {
        let filters = vec![filter.spread_over(Filter::BAND)];
        (Conv { filters, ..conv.clone() }, Step { inputs: vec![band], ..step.clone() })
    })
}
