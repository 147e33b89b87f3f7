//! Chooses a policy's threshold from a site's own rows, which have no labels and may show the policy's people too.
//!
//! Their tracks are found first, with the threshold that pairs of strangers give. Whoever was in view together with one of
//! those tracks is surely someone else, and the threshold is calibrated on them.

use std::collections::HashMap;

use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::gallery::Gallery;
use crate::internal::unix_time;
use crate::policy::{Policy, TrackVote};
use crate::similarity::similarity;

const PAIRS: usize = 200_000;
/// A crop is compared with several pictures, so a single pair of strangers may match only this share of the rate.
const SHARE_FOR_A_PAIR: f64 = 0.1;
/// Tracks that start later are not looked at for being in view together with one.
const MOST_COMPANIONS: usize = 64;

/// A track, or a row that is in none.
struct Appearance {
    rows: Vec<Vec<f32>>,
    /// Its clip, and its first and last frame or second there.
    span: Option<(usize, f64, f64)>,
}

/// Rows of a site's galleries, for [`Policy::calibrate_on`].
#[derive(Default)]
pub struct SiteSample {
    fingerprints: Vec<(String, usize)>,
    appearances: Vec<Appearance>,
    clips: usize,
    rows: usize,
}

/// What [`Policy::calibrate_on`] found.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct SiteCalibration {
    /// The rows that were taken to show other people.
    pub others: usize,
    /// How many of those the policy now catches.
    pub false_routes: usize,
    /// How many of all the rows it now catches.
    pub matched: usize,
    /// All the rows.
    pub rows: usize,
}

impl SiteSample {
    /// The most rows that it takes. They stay in memory.
    pub const MOST_ROWS: usize = 50_000;

    /// Takes a gallery's rows until it [is full](Self::is_full).
    pub fn add(&mut self, gallery: &Gallery) {
        self.fingerprints.push((gallery.fingerprint().into(), gallery.dimension()));
        let (mut tracks, mut clips) = (HashMap::new(), HashMap::new());
        for row in gallery.rows().take(Self::MOST_ROWS - self.rows) {
            let times = row.details.span().map(|span| [*span.start(), *span.end()].map(unix_time::to_seconds));
            let moments = if row.details.visit.is_some() { times } else { row.frame().map(|frame| [frame as f64; 2]) };
            let next = (self.clips + clips.len(), self.appearances.len());
            let clip = *clips.entry(row.clip()).or_insert(next.0);
            let index = row.visit().map_or(next.1, |visit| *tracks.entry(visit).or_insert(next.1));
            if index == next.1 {
                self.appearances
                    .push(Appearance { rows: Vec::new(), span: moments.map(|[first, last]| (clip, first, last)) });
            }
            let appearance = &mut self.appearances[index];
            appearance.rows.push(gallery.uncentred(&row));
            if let Some(((_, first, last), moments)) = appearance.span.as_mut().zip(moments) {
                (*first, *last) = (first.min(moments[0]), last.max(moments[1]));
            }
            self.rows += 1;
        }
        self.clips += clips.len();
    }

    /// Whether it has all the rows that it takes.
    pub fn is_full(&self) -> bool {
        self.rows == Self::MOST_ROWS
    }

    /// For each appearance, the others that were in view together with it.
    fn companions(&self) -> Vec<Vec<usize>> {
        let mut spans: Vec<_> =
            self.appearances.iter().enumerate().filter_map(|(index, one)| Some((one.span?, index))).collect();
        spans.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let mut companions = vec![Vec::new(); self.appearances.len()];
        for (position, &((clip, _, last), index)) in spans.iter().enumerate() {
            let later = spans[position + 1..]
                .iter()
                .take_while(|((other_clip, first, _), _)| *other_clip == clip && *first <= last);
            for &(_, other) in later.take(MOST_COMPANIONS) {
                companions[index].push(other);
                companions[other].push(index);
            }
        }
        companions
    }

    /// The similarity that `share` of the pairs of strangers reach. Where nobody is in view together, all pairs count.
    fn pair_threshold(&self, companions: &[Vec<usize>], share: f64) -> Option<f32> {
        let (mut random, has_company) =
            (fastrand::Rng::with_seed(0), companions.iter().any(|others| !others.is_empty()));
        let rows =
            self.appearances.iter().enumerate().flat_map(|(index, one)| one.rows.iter().map(move |row| (index, row)));
        let rows: Vec<_> = rows.filter(|(index, _)| !has_company || !companions[*index].is_empty()).collect();
        let pair = |_| {
            let &(index, row) = random.choice(&rows)?;
            let other = if has_company { *random.choice(&companions[index])? } else { random.choice(&rows)?.0 };
            (other != index).then_some(similarity(row, random.choice(&self.appearances[other].rows)?))
        };
        let mut scores: Vec<_> = (0..PAIRS).filter_map(pair).collect();
        scores.sort_by(|a, b| b.total_cmp(a));
        scores.get((share * scores.len() as f64) as usize).copied()
    }
}

/// Counts the rows that a policy would catch, among appearances whose rows have these scores.
struct Catch {
    threshold: f32,
    is_by_track: bool,
}

impl Catch {
    fn vote(&self, scores: &[f32]) -> TrackVote {
        let mut vote = TrackVote::default();
        scores.iter().for_each(|&score| vote.add(score > self.threshold));
        vote
    }

    fn count(&self, appearances: &[&Vec<f32>]) -> usize {
        let caught = |scores: &&Vec<f32>| match self.is_by_track && self.vote(scores).forgets_it_all() {
            true => scores.len(),
            false => scores.iter().filter(|&&score| score > self.threshold).count(),
        };
        appearances.iter().map(caught).sum()
    }
}

impl Policy {
    /// Sets the threshold so that at most about `rate` of the other people's rows at a site are taken for someone in the
    /// policy, whole tracks included. The policy's own people may be among the rows.
    pub fn calibrate_on(&mut self, site: &SiteSample, rate: f64) -> Result<SiteCalibration> {
        self.check_rate(rate)?;
        site.fingerprints
            .iter()
            .try_for_each(|(fingerprint, dimension)| self.check_gallery(fingerprint, *dimension))?;
        let companions = site.companions();
        let found: Vec<Vec<_>> = site
            .appearances
            .par_iter()
            .map(|one| one.rows.iter().map(|row| self.nearest_person(row)).collect())
            .collect();
        let scores: Vec<Vec<_>> = found.iter().map(|rows| rows.iter().map(|&(score, _)| score).collect()).collect();
        let too_few = |found: usize| {
            Error::Policy(format!(
                "a rate of {rate} needs {} rows of other people, and there are {found}",
                rate.recip().ceil()
            ))
        };
        let floor = site.pair_threshold(&companions, SHARE_FOR_A_PAIR * rate).ok_or_else(|| too_few(0))?;

        // One person is in one place at a time, so of two alike tracks that are in view together the weaker is a stranger's.
        let mean = |index: usize| scores[index].iter().sum::<f32>() / scores[index].len() as f32;
        let (mut strongest_first, mut shows) = (Vec::from_iter(0..scores.len()), vec![None; scores.len()]);
        strongest_first.sort_by(|&a, &b| mean(b).total_cmp(&mean(a)));
        for index in strongest_first {
            let person = found[index].iter().max_by(|a, b| a.0.total_cmp(&b.0)).map(|&(_, person)| person);
            let is_alike = Catch { threshold: floor, is_by_track: true }.vote(&scores[index]).forgets_it_all();
            shows[index] = person.filter(|_| is_alike && companions[index].iter().all(|&other| shows[other] != person));
        }
        let others = |must_be_sure: bool| {
            let is_sure = |index: usize| companions[index].iter().any(|&other| shows[other].is_some());
            let chosen = (0..scores.len()).filter(|&index| shows[index].is_none() && (!must_be_sure || is_sure(index)));
            chosen.map(|index| &scores[index]).collect::<Vec<_>>()
        };
        let row_count = |others: &[&Vec<f32>]| others.iter().map(|scores| scores.len()).sum::<usize>();
        let allowed = |others: &[&Vec<f32>]| (rate * row_count(others) as f64) as usize;
        let others = Some(others(true)).filter(|sure| allowed(sure) > 0).unwrap_or_else(|| others(false));
        if allowed(&others) == 0 {
            return Err(too_few(row_count(&others)));
        }

        let mut candidates: Vec<_> = others.iter().copied().flatten().copied().collect();
        candidates.sort_by(f32::total_cmp);
        let is_by_track = !self.has_one_mean();
        let at = |threshold| Catch { threshold, is_by_track };
        let lowest = candidates[candidates.partition_point(|&score| at(score).count(&others) > allowed(&others))];
        let catch = at(lowest.max(floor).min(1.0f32.next_down()));
        self.set_threshold(catch.threshold)?;
        let matched = catch.count(&scores.iter().collect::<Vec<_>>());
        Ok(SiteCalibration { others: row_count(&others), false_routes: catch.count(&others), matched, rows: site.rows })
    }
}

/// Embeddings stay out of logs.
impl std::fmt::Debug for SiteSample {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "SiteSample({} rows)", self.rows)
    }
}
