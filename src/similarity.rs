//! Comparing embeddings.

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

pub(crate) fn normalise(row: &mut [f32]) {
    let length = similarity(row, row).sqrt().max(f32::MIN_POSITIVE);
    row.iter_mut().for_each(|value| *value /= length);
}

pub(crate) fn unit(row: &[f32]) -> Vec<f32> {
    let mut row = row.to_vec();
    normalise(&mut row);
    row
}

/// Adds `weight` times `row` to `sum`.
pub(crate) fn add_scaled(sum: &mut [f32], weight: f32, row: &[f32]) {
    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
}

pub(crate) fn is_unit(row: &[f32], dimension: usize) -> bool {
    row.len() == dimension && (similarity(row, row) - 1.0).abs() < 0.01
}
