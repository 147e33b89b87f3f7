//! Groups visits into people by average linkage: the two most alike groups are joined, again and again, unless they were in
//! one camera together.

use std::collections::BinaryHeap;

use rayon::prelude::*;

use super::track::Span;
use crate::similarity::{add_scaled, similarity};

/// How many of a visit's nearest others say how common its look is.
const NEIGHBOURS: usize = 10;
/// The share of that commonness which is taken off its similarities.
const COMMONNESS_WEIGHT: f32 = 0.5;
/// Fewer groups than this are compared on the caller's thread.
const LEAST_SHARE: usize = 512;

/// Visits that are taken to be one person's.
pub(super) struct Group {
    /// Indices of the visits.
    pub members: Vec<usize>,
    pub spans: Vec<Span>,
    /// The weighted mean of their appearances, so its product with another is the mean over all their pairs.
    pub mean: Vec<f32>,
    weight: f32,
    commonness: f32,
}

impl Group {
    pub fn of_one(member: usize, span: Span, appearance: Vec<f32>, embedding_count: usize) -> Self {
        // A long visit is surer than a glimpse, but its frames repeat each other.
        let weight = (embedding_count.min(100) as f32).sqrt();
        Self { members: vec![member], spans: vec![span], mean: appearance, weight, commonness: 0.0 }
    }

    pub fn meets(&self, spans: &[Span]) -> bool {
        self.spans.iter().any(|own| spans.iter().any(|other| own.meets(other)))
    }

    fn score(&self, other: &Self) -> f32 {
        similarity(&self.mean, &other.mean) - COMMONNESS_WEIGHT * self.commonness.midpoint(other.commonness)
    }

    fn joined(mut self, other: Self) -> Self {
        let share = other.weight / (self.weight + other.weight);
        self.mean.iter_mut().for_each(|value| *value *= 1.0 - share);
        add_scaled(&mut self.mean, share, &other.mean);
        self.commonness += share * (other.commonness - self.commonness);
        self.weight += other.weight;
        self.members.extend(other.members);
        self.spans.extend(other.spans);
        self
    }
}

/// Someone in plain dark clothes is near many strangers, and someone in an odd coat is near none. So each visit's
/// similarities are lowered by how much nearer its neighbours are than the average visit's.
fn measure_commonness(groups: &mut [Group]) {
    if groups.len() <= 2 * NEIGHBOURS {
        return;
    }
    let nearness = |group: &Group| {
        let mut scores: Vec<_> = groups.iter().map(|other| similarity(&group.mean, &other.mean)).collect();
        let (nearest, ..) = scores.select_nth_unstable_by(NEIGHBOURS + 1, |a, b| b.total_cmp(a));
        // One of them is the visit itself.
        (nearest.iter().sum::<f32>() - 1.0) / NEIGHBOURS as f32
    };
    let all: Vec<_> = groups.par_iter().map(nearness).collect();
    let usual = all.iter().sum::<f32>() / all.len() as f32;
    groups.iter_mut().zip(all).for_each(|(group, nearness)| group.commonness = nearness - usual);
}

/// Two groups that may be joined. The bits of a positive float sort as its value does.
type Pair = (u32, usize, usize);

fn best_pair(groups: &[Option<Group>], index: usize, threshold: f32) -> Option<Pair> {
    let group = groups[index].as_ref()?;
    let pair = |(other_index, other): (usize, &Option<Group>)| {
        let other = other.as_ref().filter(|_| other_index != index)?;
        let margin = group.score(other) - threshold;
        (margin > 0.0 && !group.meets(&other.spans)).then_some((margin.to_bits(), index, other_index))
    };
    groups.par_iter().enumerate().with_min_len(LEAST_SHARE).filter_map(pair).max()
}

/// The groups come out in the order of their first members.
pub(super) fn join(mut groups: Vec<Group>, threshold: f32) -> Vec<Group> {
    measure_commonness(&mut groups);
    let mut groups: Vec<_> = groups.into_iter().map(Some).collect();
    let mut pairs: BinaryHeap<_> = (0..groups.len()).filter_map(|index| best_pair(&groups, index, threshold)).collect();
    // A joined group is never nearer to a third than the nearer of its halves was, so a pair that has gone stale only needs
    // to be found again when its turn comes. No table of all pairs is kept.
    while let Some((_, first, second)) = pairs.pop() {
        let stale = match groups.get_disjoint_mut([first, second]) {
            Ok([a @ Some(_), b @ Some(_)]) => {
                let joined = a.take().zip(b.take()).map(|(a, b)| a.joined(b));
                groups.push(joined);
                groups.len() - 1
            }
            _ => first,
        };
        pairs.extend(best_pair(&groups, stale, threshold));
    }
    let mut groups: Vec<_> = groups.into_iter().flatten().collect();
    groups.sort_by_key(|group| group.members.iter().min().copied());
    groups
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;
    use crate::similarity::unit;

    /// Tries every pair again after each join.
    fn join_plainly(mut groups: Vec<Group>, threshold: f32) -> Vec<Group> {
        measure_commonness(&mut groups);
        loop {
            let pairs = (0..groups.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
            let allowed = pairs.filter(|&(a, b)| !groups[a].meets(&groups[b].spans));
            let best = allowed.map(|(a, b)| (groups[a].score(&groups[b]), a, b)).max_by(|x, y| x.0.total_cmp(&y.0));
            let Some((_, a, b)) = best.filter(|best| best.0 > threshold) else { return groups };
            let (b, a) = (groups.remove(b), groups.remove(a));
            groups.push(a.joined(b));
        }
    }

    #[test]
    fn it_joins_what_trying_every_pair_joins() {
        let visits = || {
            let mut random = fastrand::Rng::with_seed(1);
            let visit = |member| {
                let first = UNIX_EPOCH + Duration::from_secs(random.u64(..100));
                let span = Span { camera: random.usize(..2), first, last: first + Duration::from_secs(10) };
                Group::of_one(member, span, unit(&[(); 4].map(|()| random.f32() - 0.5)), random.usize(1..50))
            };
            (0..90).map(visit).collect()
        };
        let [found, expected] = [join, join_plainly].map(|join| {
            let mut members: Vec<_> = join(visits(), 0.6).into_iter().map(|group| group.members).collect();
            members.iter_mut().for_each(|members| members.sort());
            members.sort();
            members
        });
        assert_eq!(found, expected);
        assert!((10..45).contains(&found.len()));
    }
}
