//! A few directions that stand for any number of embeddings of one person.

use crate::similarity::{add_scaled, normalise, similarity};

/// At most a fixed number of views. Past that, the two that cost least to merge become one.
#[derive(Clone, Debug)]
pub struct Views<T> {
    most: usize,
    views: Vec<View<T>>,
}

#[derive(Clone, Debug)]
struct View<T> {
    direction: Vec<f32>,
    weight: f32,
    /// Of what was merged into it, the embedding that lay nearest, and what came with that.
    example: (Vec<f32>, T),
}

impl<T> Views<T> {
    /// Starts with none, and keeps at most `most`.
    pub fn new(most: usize) -> Self {
        Self { most, views: Vec::new() }
    }

    /// For each view, the embedding that stands for it best, and its label.
    pub fn into_examples(self) -> impl Iterator<Item = (Vec<f32>, T)> {
        self.views.into_iter().map(|view| view.example)
    }

    pub(crate) fn directions(&self) -> impl Iterator<Item = &[f32]> {
        self.views.iter().map(|view| view.direction.as_slice())
    }

    /// Takes one more unit embedding, with a label that says where it came from.
    pub fn add(&mut self, embedding: &[f32], label: T) {
        self.views.push(View { direction: embedding.into(), weight: 1.0, example: (embedding.into(), label) });
        if self.views.len() > self.most {
            self.merge_nearest();
        }
    }

    /// The cost is Ward's: a view that few embeddings share goes before two well-used ones are blurred.
    fn merge_nearest(&mut self) {
        let cost = |&(a, b): &(usize, usize)| {
            let (a, b) = (&self.views[a], &self.views[b]);
            (1.0 - similarity(&a.direction, &b.direction)) * a.weight * b.weight / (a.weight + b.weight)
        };
        let pairs = (0..self.views.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
        let Some((_, (a, b))) = pairs.map(|pair| (cost(&pair), pair)).min_by(|x, y| x.0.total_cmp(&y.0)) else {
            return;
        };
        let (gone, kept) = (self.views.remove(b), &mut self.views[a]);
        add_scaled(&mut kept.direction, gone.weight / kept.weight, &gone.direction);
        normalise(&mut kept.direction);
        kept.weight += gone.weight;
        if similarity(&gone.example.0, &kept.direction) > similarity(&kept.example.0, &kept.direction) {
            kept.example = gone.example;
        }
    }
}
