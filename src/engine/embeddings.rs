//! What a call returns: one slot for each crop or box, in order.

use std::ops::Range;

use crate::centre::Centre;
use crate::plan::route;
use crate::similarity::similarity;

/// Why one crop or box has no embedding. The others in its call are unharmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// A value in the network grew past what the device's numbers hold.
    #[error("the network overflowed on this image")]
    Overflow,
    /// The crop shows someone whom the policy forgets. This is not a failure.
    #[error("suppressed by the forget policy")]
    Suppressed,
    /// The box has no width or no height, once its edges are rounded to whole pixels.
    #[error("the box is empty")]
    EmptyBox,
    /// The box's right edge is left of its left edge, or its bottom is above its top.
    #[error("the box has a negative width or height")]
    InvertedBox,
    /// An edge of the box is NaN or infinite.
    #[error("the box has an edge that is not a finite number")]
    NonFiniteBox,
    /// No pixel of the box is in the frame.
    #[error("the box is outside the frame")]
    OutsideFrame,
}

/// Unit-length embeddings, so the dot product of two is their cosine similarity.
#[derive(Clone, PartialEq)]
pub struct Embeddings {
    values: Vec<f32>,
    rejections: Vec<Option<Rejection>>,
    matched_policy: Vec<bool>,
    dimension: usize,
}

impl Embeddings {
    /// Each `result_len` of `results` is an embedding, and then its routes if there was a policy.
    pub(super) fn new(results: Vec<f32>, result_len: usize, dimension: usize) -> Self {
        let mut embeddings = Self { values: Vec::with_capacity(results.len()), ..Self::empty(dimension) };
        for (row, routes) in results.chunks(result_len).map(|result| result.split_at(dimension)) {
            let route = routes.first().copied().unwrap_or(route::RETAIN);
            // An overflow leaves NaN, or zeros if it was the length that overflowed.
            let is_sound = route != route::OVERFLOW && (similarity(row, row) - 1.0).abs() < 0.01;
            let rejection = if route == route::SUPPRESS {
                Some(Rejection::Suppressed)
            } else {
                (!is_sound).then_some(Rejection::Overflow)
            };
            // A suppressed embedding is not kept at all.
            embeddings.values.extend(row.iter().map(|&value| if rejection.is_none() { value } else { 0.0 }));
            embeddings.rejections.push(rejection);
            embeddings.matched_policy.push(route == route::FORGET || route == route::SUPPRESS);
        }
        embeddings
    }

    /// Subtracts each row's centre, if it has one.
    pub(super) fn centred(mut self, centres: &[Option<&Centre>]) -> Self {
        for ((row, rejection), centre) in self.values.chunks_mut(self.dimension).zip(&self.rejections).zip(centres) {
            centre.filter(|_| rejection.is_none()).inspect(|centre| centre.subtract_from(row));
        }
        self
    }

    pub(crate) fn empty(dimension: usize) -> Self {
        Self { values: Vec::new(), rejections: Vec::new(), matched_policy: Vec::new(), dimension }
    }

    /// Puts these rows, in order, into the slots that have no rejection of their own.
    pub(crate) fn spread(self, slots: impl Iterator<Item = Option<Rejection>>) -> Self {
        let (mut spread, mut next) = (Self::empty(self.dimension), 0);
        for rejection in slots {
            if rejection.is_some() {
                spread.values.resize(spread.values.len() + self.dimension, 0.0);
                spread.rejections.push(rejection);
                spread.matched_policy.push(false);
            } else {
                spread.append(&self, next..next + 1);
                next += 1;
            }
        }
        spread
    }

    pub(crate) fn rows(&self, rows: Range<usize>) -> Self {
        let mut part = Self::empty(self.dimension);
        part.append(self, rows);
        part
    }

    fn append(&mut self, other: &Self, rows: Range<usize>) {
        self.values.extend(&other.values[rows.start * self.dimension..rows.end * self.dimension]);
        self.rejections.extend(&other.rejections[rows.clone()]);
        self.matched_policy.extend(&other.matched_policy[rows]);
    }

    /// Every slot's values, one row after another. A rejected slot holds zeros, which match nobody.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Whether a crop matched the policy, and so was suppressed or went through the forget adapter. That reveals that
    /// an enrolled person was seen: use it to measure a policy, and keep it out of logs.
    ///
    /// # Panics
    /// If `index` is not less than [`len`](Self::len).
    pub fn matched_policy(&self, index: usize) -> bool {
        self.matched_policy[index]
    }

    /// The number of crops or boxes.
    pub fn len(&self) -> usize {
        self.rejections.len()
    }

    /// Whether there were no crops.
    pub fn is_empty(&self) -> bool {
        self.rejections.is_empty()
    }

    /// The number of values in each embedding.
    pub fn dimension(&self) -> usize {
        self.dimension
    }

    /// One crop's embedding.
    ///
    /// # Panics
    /// If `index` is not less than [`len`](Self::len).
    pub fn row(&self, index: usize) -> Result<&[f32], Rejection> {
        self.rejections[index].map_or_else(|| Ok(&self.values[index * self.dimension..][..self.dimension]), Err)
    }

    /// Every crop's embedding, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Result<&[f32], Rejection>> {
        (0..self.len()).map(|index| self.row(index))
    }
}

impl std::fmt::Debug for Embeddings {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Embeddings({}x{})", self.len(), self.dimension)
    }
}
