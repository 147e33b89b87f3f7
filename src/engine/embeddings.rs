//! What a call returns: one slot for each crop, in order.

/// Why one crop has no embedding. The others in its call are unharmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// A value in the network grew past what the device's numbers hold.
    #[error("the network overflowed on this image")]
    Overflow,
}

/// Unit-length embeddings, so the dot product of two is their cosine similarity.
#[derive(Clone, Debug, PartialEq)]
pub struct Embeddings {
    values: Vec<f32>,
    rejections: Vec<Option<Rejection>>,
    dimension: usize,
}

impl Embeddings {
    pub(super) fn new(values: Vec<f32>, dimension: usize) -> Self {
        // An overflow leaves NaN, or zeros if it was the length that overflowed.
        let is_unit = |row: &[f32]| (similarity(row, row) - 1.0).abs() < 0.01;
        let rejections = values.chunks(dimension).map(|row| (!is_unit(row)).then_some(Rejection::Overflow)).collect();
        Self { values, rejections, dimension }
    }

    /// The number of crops.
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

/// The dot product, which for two embeddings of one model is their cosine similarity.
///
/// # Panics
/// If their lengths differ.
pub fn similarity(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len(), "embeddings of different models cannot be compared");
    // Independent sums let the compiler vectorise.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<32>(), b.as_chunks::<32>());
    let sums = a.iter().zip(b).fold([0.0; 32], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
