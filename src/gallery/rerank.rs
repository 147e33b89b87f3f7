//! k-reciprocal re-ranking (Zhong et al., CVPR 2017), with lists of neighbours in place of its matrices of distances.
//!
//! Two rows are reciprocal neighbours when each is among the other's nearest. Each row is described by weights over those,
//! and rows whose descriptions overlap are near, even if their own embeddings are not.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::nearest_rows;
use crate::similarity::similarity;

/// The paper's k1, k2 and λ.
const NEIGHBOURS: usize = 20;
const AVERAGED: usize = 6;
const ORIGINAL_SHARE: f32 = 0.3;

/// Rows, with a weight for each.
type Weights = Vec<(usize, f32)>;

pub(crate) struct Neighbourhoods<'a> {
    rows: &'a [&'a [f32]],
    /// Each row's squared distance to the row that is farthest from it.
    farthest: Vec<f32>,
    descriptions: Vec<Weights>,
    /// For each row, the rows whose descriptions have it.
    described_by: Vec<Weights>,
}

fn squared_distance(similarity: f32) -> f32 {
    (2.0 - 2.0 * similarity).max(0.0)
}

fn reciprocal(nearest: &[Vec<usize>], row: usize, count: usize) -> Vec<usize> {
    let first = |row: usize| nearest[row].iter().take(count + 1).copied();
    first(row).filter(|&other| first(other).any(|back| back == row)).collect()
}

/// A row's reciprocal neighbours, with those of any of them that mostly shares its own.
fn expanded(nearest: &[Vec<usize>], row: usize) -> Vec<usize> {
    let own = reciprocal(nearest, row, NEIGHBOURS);
    let theirs = own.iter().map(|&other| reciprocal(nearest, other, NEIGHBOURS / 2));
    let shared = theirs.filter(|theirs| 3 * theirs.iter().filter(|one| own.contains(one)).count() > 2 * theirs.len());
    let mut all: Vec<_> = shared.flatten().chain(own.iter().copied()).collect();
    all.sort_unstable();
    all.dedup();
    all
}

impl<'a> Neighbourhoods<'a> {
    /// `rows` are the queries and the gallery together. There is at least one.
    pub fn new(rows: &'a [&'a [f32]]) -> Self {
        let (values, dimension) = (rows.concat(), rows[0].len());
        let nearest = nearest_rows(&values, dimension, &values, NEIGHBOURS + 1);
        let nearest: Vec<Vec<_>> =
            nearest.into_iter().map(|found| found.into_iter().map(|(_, row)| row).collect()).collect();
        let opposites: Vec<_> = values.iter().map(|value| -value).collect();
        let farthest = nearest_rows(&values, dimension, &opposites, 1).into_iter();
        let farthest = farthest.map(|found| squared_distance(-found[0].0).max(f32::MIN_POSITIVE)).collect();
        let mut all = Self { rows, farthest, descriptions: Vec::new(), described_by: vec![Vec::new(); rows.len()] };

        let describe = |row: usize| {
            let weights = expanded(&nearest, row).into_iter().map(|other| (other, (-all.original(row, other)).exp()));
            let (weights, mut sum) = (weights.collect::<Weights>(), 0.0);
            weights.iter().for_each(|(_, weight)| sum += weight);
            weights.into_iter().map(|(other, weight)| (other, weight / sum)).collect()
        };
        let alone: Vec<Weights> = (0..rows.len()).into_par_iter().map(describe).collect();
        let average = |nearest: &Vec<usize>| {
            let (chosen, mut sums) = (&nearest[..nearest.len().min(AVERAGED)], BTreeMap::new());
            for &(other, weight) in chosen.iter().flat_map(|&row| &alone[row]) {
                *sums.entry(other).or_default() += weight / chosen.len() as f32;
            }
            sums.into_iter().collect()
        };
        all.descriptions = nearest.par_iter().map(average).collect();
        for (row, description) in all.descriptions.iter().enumerate() {
            description.iter().for_each(|&(other, weight)| all.described_by[other].push((row, weight)));
        }
        all
    }

    fn original(&self, row: usize, other: usize) -> f32 {
        squared_distance(similarity(self.rows[row], self.rows[other])) / self.farthest[row]
    }

    /// To every row, from 0 to 1.
    pub fn distances_from(&self, row: usize) -> Vec<f32> {
        let mut shared = vec![0.0; self.rows.len()];
        for &(neighbour, own) in &self.descriptions[row] {
            self.described_by[neighbour].iter().for_each(|&(other, theirs)| shared[other] += own.min(theirs));
        }
        let jaccard = shared.into_iter().map(|shared: f32| 1.0 - shared / (2.0 - shared));
        jaccard
            .enumerate()
            .map(|(other, jaccard)| (1.0 - ORIGINAL_SHARE) * jaccard + ORIGINAL_SHARE * self.original(row, other))
            .collect()
    }
}
