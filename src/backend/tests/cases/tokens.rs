//! A transformer's other operators, and routing.

use super::{BATCH, Maker, shape};
use crate::model::graph::{Shape, Tokens};
use crate::plan::{Operator, Router, Value, route};

impl Maker {
    pub(super) fn transformer(&mut self) {
        let usual = [(1, 1, 64, 2.0), (17, 3, 64, 2.0), (129, 2, 64, 8.0), (512, 1, 64, 3.0)];
        let others = [(150, 2, 32, 4.0), (17, 3, 56, 2.0), (33, 2, 72, 2.0), (101, 1, 128, 4.0)];
        for (tokens, heads, head_size, reach) in usual.into_iter().chain(others) {
            let inputs = vec![self.map(Shape::rows(tokens, 3 * heads * head_size), 0.0, reach)];
            self.add("", Operator::Attention { head_size }, inputs, Shape::rows(tokens, heads * head_size));
        }
        for from in [shape(1, 1, 8), shape(7, 3, 200), shape(5, 1, 1544)] {
            let (c, last, mut x) = (from.channels, from.pixels() - 1, self.map(from, 1.0, 2.0));
            for (leading, offset_tokens) in [(1, 0), (0, from.pixels()), (3, 1)] {
                let to = Shape::rows(leading + from.pixels(), c);
                let [offsets, domain_offsets] = [to.len(), BATCH * c].map(|len| self.values(len, 0.0, 1.0));
                let tokens = Tokens { offsets, domain_offsets, offset_tokens };
                self.add(&format!("after {leading}"), Operator::Tokens(tokens), vec![x.clone()], to);
            }
            for (tokens, as_vector) in [(vec![0], true), (vec![last, 0, last / 2, last], false)] {
                let to = Shape::rows(tokens.len(), c);
                self.add("", Operator::Select { tokens, as_vector }, vec![x.clone()], to);
            }
            x.1[5] = 3000.0;
            let operator = Operator::LayerNorm { affine: self.affine(c, c, 2.0), epsilon: 1e-6 };
            self.add("with an outlier of 3,000", operator, vec![x], from);
        }
    }

    /// Image 0 is the first prototype, image 1 the last, and image 2 neither.
    pub(super) fn routes(&mut self) {
        for (count, trained, c) in [(0, 0, 8), (1, 1, 24), (1, 0, 136), (37, 20, 136), (10_000, 9_999, 72)] {
            let mut unit_row = |_| {
                let row = self.values(c, 0.0, 1.0);
                let length = row.iter().map(|x| x * x).sum::<f32>().sqrt();
                row.into_iter().map(move |x| x / length)
            };
            let rows: Vec<f32> = (0..count.max(1) + 1).flat_map(&mut unit_row).collect();
            let features = [&rows[..c], &rows[rows.len() - 2 * c..]].concat();
            let router = Router { prototypes: rows[..count * c].into(), trained, threshold: 0.8 };
            let input = (Value { index: 0, shape: Shape::rows(1, c), is_feature_map: false, levels: None }, features);
            self.add(&format!("among {count}"), Operator::Route(router), vec![input], Shape::rows(1, route::FIELDS));
        }
    }
}
