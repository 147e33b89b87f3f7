//! Scores retrieval by the standard protocol, without holding a distance matrix.

use std::collections::HashMap;

use rayon::prelude::*;

use crate::gallery::rerank::Neighbourhoods;
use crate::similarity::similarity;

/// Queries that share one pass over the gallery.
const QUERY_BLOCK: usize = 16;

/// A labelled embedding.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// Its unit-length embedding.
    pub embedding: &'a [f32],
    /// Who it shows.
    pub person: usize,
    /// Which camera took it. A query's matches from its own camera are left out.
    pub camera: usize,
}

/// Where one query's matches ranked, counting from 1. A wrong row that ties with a match ranks above it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ranking {
    /// The rank of the best match.
    pub first_rank: usize,
    /// The gallery index of the best match.
    pub first_match: usize,
    /// The mean, over the matches, of the precision at each.
    pub average_precision: f64,
    /// The number of matches divided by the rank of the last.
    pub inverse_negative_penalty: f64,
}

/// Counts of similarities from -1 to 1, in steps of 0.0001.
#[derive(Clone, Debug)]
pub struct Histogram(Vec<u64>);

impl Histogram {
    const BINS: usize = 20_000;

    fn bin(similarity: f64) -> usize {
        (((similarity + 1.0) * (Self::BINS / 2) as f64) as usize).min(Self::BINS)
    }

    pub(crate) fn add(&mut self, similarity: f32) {
        self.0[Self::bin(similarity.into())] += 1;
    }

    fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(count, more)| *count += more);
    }

    /// The number of pairs.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    /// The share of pairs whose similarity is at least `threshold`, rounded to the nearest step.
    pub fn share_from(&self, threshold: f64) -> f64 {
        let first = Self::bin(threshold + 1.0 / Self::BINS as f64);
        self.0[first..].iter().sum::<u64>() as f64 / self.total().max(1) as f64
    }

    /// The lowest threshold that at most `share` of the pairs reach; `None` with too few pairs to measure that share.
    pub fn threshold_for(&self, share: f64) -> Option<f64> {
        let mut allowed = Some((share * self.total() as f64) as u64).filter(|&allowed| allowed > 0);
        allowed?;
        let too_many = self.0.iter().rposition(|&count| {
            allowed = allowed.and_then(|allowed| allowed.checked_sub(count));
            allowed.is_none()
        });
        let half = (Self::BINS / 2) as f64;
        Some((too_many.map_or(0, |bin| bin + 1) as f64 - half) / half)
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self(vec![0; Self::BINS + 1])
    }
}

/// The outcome of ranking a gallery for each query.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scores {
    /// For each query; `None` if no other camera has a match, and then it counts in no score.
    pub rankings: Vec<Option<Ranking>>,
    /// Pairs of one person in different cameras.
    pub same_person: Histogram,
    /// Pairs of different people.
    pub different_people: Histogram,
}

impl Scores {
    /// Ranks `gallery` for each of `queries`, on rayon's current pool.
    pub fn new(queries: &[Sample], gallery: &[Sample]) -> Self {
        Self::ranked_by(queries, gallery, |_| None)
    }

    /// The same, in the order of k-reciprocal re-ranking (Zhong et al., CVPR 2017; k1 = 20, k2 = 6, λ = 0.3) over the queries
    /// and the gallery together. The histograms are still of cosines.
    pub fn reranked(queries: &[Sample], gallery: &[Sample]) -> Self {
        // A sample that is both a query and in the gallery is one row.
        let (mut rows, mut indices) = (Vec::new(), HashMap::new());
        let key = |sample: &Sample| sample.embedding.as_ptr() as usize;
        for sample in queries.iter().chain(gallery) {
            indices.entry(key(sample)).or_insert_with(|| {
                rows.push(sample.embedding);
                rows.len() - 1
            });
        }
        let neighbourhoods = (!rows.is_empty()).then(|| Neighbourhoods::new(&rows));
        let gallery_rows: Vec<_> = gallery.iter().map(|sample| indices[&key(sample)]).collect();
        Self::ranked_by(queries, gallery, |query| {
            let distances = neighbourhoods.as_ref()?.distances_from(indices[&key(query)]);
            Some(gallery_rows.iter().map(|&row| -distances[row]).collect())
        })
    }

    /// `nearness` may give a query's gallery another order than the cosines'.
    fn ranked_by(
        queries: &[Sample],
        gallery: &[Sample],
        nearness: impl Fn(&Sample) -> Option<Vec<f32>> + Sync,
    ) -> Self {
        let add_block = |mut scores: Self, block: &[Sample]| {
            let mut similarities = vec![Vec::with_capacity(gallery.len()); block.len()];
            for row in gallery {
                for (of_query, query) in similarities.iter_mut().zip(block) {
                    of_query.push(similarity(query.embedding, row.embedding));
                }
            }
            for (query, similarities) in block.iter().zip(&similarities) {
                let ranking =
                    scores.rank(query, gallery, similarities, nearness(query).as_deref().unwrap_or(similarities));
                scores.rankings.push(ranking);
            }
            scores
        };
        queries.par_chunks(QUERY_BLOCK).fold(Self::default, add_block).reduce(Self::default, Self::followed_by)
    }

    /// Pools two sets of queries, such as the splits of a small data set.
    #[must_use]
    pub fn followed_by(mut self, other: Self) -> Self {
        self.rankings.extend(other.rankings);
        self.same_person.merge(&other.same_person);
        self.different_people.merge(&other.different_people);
        self
    }

    /// Only the matches are sorted. Each wrong row is then counted against the matches that it beats.
    fn rank(&mut self, query: &Sample, gallery: &[Sample], similarities: &[f32], nearness: &[f32]) -> Option<Ranking> {
        let is_match = |&row: &usize| gallery[row].person == query.person && gallery[row].camera != query.camera;
        let mut matches: Vec<_> = (0..gallery.len()).filter(is_match).collect();
        matches.sort_by(|&a, &b| nearness[b].total_cmp(&nearness[a]));
        matches.iter().for_each(|&row| self.same_person.add(similarities[row]));

        let mut wrong_just_before = vec![0; matches.len() + 1];
        for wrong in (0..gallery.len()).filter(|&row| gallery[row].person != query.person) {
            self.different_people.add(similarities[wrong]);
            wrong_just_before[matches.partition_point(|&row| nearness[row] > nearness[wrong])] += 1;
        }

        let first_match = *matches.first()?;
        let (mut rank, mut precisions) = (0, 0.0);
        for (found, wrong) in wrong_just_before[..matches.len()].iter().enumerate() {
            rank += wrong + 1;
            precisions += (found + 1) as f64 / rank as f64;
        }
        Some(Ranking {
            first_rank: wrong_just_before[0] + 1,
            first_match,
            average_precision: precisions / matches.len() as f64,
            inverse_negative_penalty: matches.len() as f64 / rank as f64,
        })
    }

    /// The number of queries that count.
    pub fn scored_queries(&self) -> usize {
        self.rankings.iter().flatten().count()
    }

    fn mean(&self, of_query: impl Fn(&Ranking) -> f64) -> f64 {
        self.rankings.iter().flatten().map(of_query).sum::<f64>() / self.scored_queries() as f64
    }

    /// The CMC curve: the share of queries with a match among their first `k`.
    pub fn rank_k(&self, k: usize) -> f64 {
        self.mean(|ranking| f64::from(ranking.first_rank <= k))
    }

    /// mAP, from 0 to 1.
    pub fn mean_average_precision(&self) -> f64 {
        self.mean(|ranking| ranking.average_precision)
    }

    /// mINP, from 0 to 1.
    pub fn mean_inverse_negative_penalty(&self) -> f64 {
        self.mean(|ranking| ranking.inverse_negative_penalty)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Scores one query of person 0 in camera 0 against (similarity, person, camera) rows.
    fn scores_of(rows: &[(f32, usize, usize)]) -> Scores {
        let embeddings: Vec<_> = rows.iter().map(|row| [row.0, (1.0 - row.0 * row.0).sqrt()]).collect();
        let gallery: Vec<_> = rows
            .iter()
            .zip(&embeddings)
            .map(|(&(_, person, camera), embedding)| Sample { embedding, person, camera })
            .collect();
        Scores::new(&[Sample { embedding: &[1.0, 0.0], person: 0, camera: 0 }], &gallery)
    }

    #[test]
    fn matches_at_ranks_one_three_and_six() {
        let own_camera = (0.99, 0, 0);
        let scores = scores_of(&[
            (0.4, 0, 1),
            (0.8, 1, 0),
            own_camera,
            (0.9, 0, 1),
            (0.6, 2, 1),
            (0.7, 0, 2),
            (0.5, 3, 1),
            (0.1, 1, 1),
        ]);
        assert!((scores.mean_average_precision() - 0.722_222).abs() < 1e-6);
        assert_eq!((scores.rank_k(1), scores.mean_inverse_negative_penalty()), (1.0, 0.5));
        assert_eq!(scores.rankings[0].as_ref().unwrap().first_match, 3);
        assert_eq!((scores.same_person.total(), scores.different_people.total()), (3, 4));
    }

    #[test]
    fn a_model_that_maps_everyone_to_one_point_does_not_score() {
        let scores = scores_of(&[(1.0, 0, 1), (1.0, 1, 1), (1.0, 2, 1)]);
        assert_eq!((scores.rank_k(2), scores.rank_k(3)), (0.0, 1.0));
    }

    #[test]
    fn a_query_matched_only_in_its_own_camera_is_skipped() {
        assert_eq!(scores_of(&[(0.9, 0, 0), (0.5, 1, 1)]).rankings, [None]);
    }

    #[test]
    fn the_threshold_lets_through_no_more_than_the_chosen_share() {
        let rows: Vec<_> = (0..100).map(|i| (i as f32 / 100.0 + 0.00505, 1, 1)).collect();
        let strangers = scores_of(&rows).different_people;
        assert_eq!(strangers.threshold_for(0.05), Some(0.9451));
        assert_eq!((strangers.share_from(0.9451), strangers.share_from(0.945)), (0.05, 0.06));
        assert_eq!(strangers.threshold_for(0.001), None);
    }
}
