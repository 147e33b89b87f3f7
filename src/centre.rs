//! Centring an embedding on its camera's mean, and undoing that.

use crate::similarity::{normalise, similarity};

/// Embeddings whose mean is longer than this are all but one point, and centring them would leave only rounding.
const LONGEST_MEAN: f32 = 0.9995;

/// The mean of one camera's unit embeddings.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Centre {
    mean: Vec<f32>,
    /// One less the mean's squared length.
    spread: f32,
}

impl Centre {
    pub fn new(mean: Vec<f32>) -> Option<Self> {
        let square = similarity(&mean, &mean);
        (square.sqrt() <= LONGEST_MEAN).then_some(Self { mean, spread: 1.0 - square })
    }

    pub fn mean(&self) -> &[f32] {
        &self.mean
    }

    pub fn subtract_from(&self, embedding: &mut [f32]) {
        embedding.iter_mut().zip(&self.mean).for_each(|(value, mean)| *value -= mean);
        normalise(embedding);
    }

    /// The embedding that was centred to `centred`. The mean lies inside the unit sphere, so the ray from it along
    /// `centred` meets the sphere at one point only.
    pub fn restore(&self, centred: &[f32]) -> Vec<f32> {
        let along = similarity(&self.mean, centred);
        let distance = (along * along + self.spread).sqrt() - along;
        self.mean.iter().zip(centred).map(|(mean, value)| mean + distance * value).collect()
    }
}

/// Whether `test` holds of the embedding that gave `row`, which was centred on one of `centres` if there are any.
pub(crate) fn holds_uncentred(centres: &[Centre], row: &[f32], test: impl Fn(&[f32]) -> bool) -> bool {
    if centres.is_empty() { test(row) } else { centres.iter().any(|centre| test(&centre.restore(row))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restoring_undoes_subtracting() {
        let centre = Centre::new(vec![0.5, 0.7, -0.1]).unwrap();
        for embedding in [[0.6, 0.8, 0.0], [-1.0, 0.0, 0.0], [0.0, 0.6, -0.8]] {
            let mut centred = embedding;
            centre.subtract_from(&mut centred);
            assert!(similarity(&centred, &embedding) < 0.99);
            assert!(centre.restore(&centred).iter().zip(embedding).all(|(found, value)| (found - value).abs() < 1e-6));
        }
    }
}
