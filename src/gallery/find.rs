//! Searching by camera and time, with one result for each visit.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::SystemTime;

use super::{Details, Gallery, Row};
use crate::error::{Error, Result};
use crate::file_stamp::FileStamp;
use crate::gallery::rerank::Neighbourhoods;

/// How many of the best results are re-ranked.
const RERANKED: usize = 1000;
/// Rows are fetched in ever larger numbers until they hold enough visits.
const GROWTH: usize = 8;

/// Which rows count. The default lets all through.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Filter {
    /// Only rows of these cameras, if any are named.
    pub cameras: Vec<String>,
    /// Only rows that stand for this time or a later one. A row with no time is then left out.
    pub from: Option<SystemTime>,
    /// Only rows that stand for this time or an earlier one. A row with no time is then left out.
    pub to: Option<SystemTime>,
}

impl Filter {
    /// Whether it lets a row through.
    pub fn admits(&self, details: &Details) -> bool {
        let span = details.span();
        (self.cameras.is_empty() || self.cameras.iter().any(|name| Some(name.as_str()) == details.camera))
            && self.from.is_none_or(|from| span.as_ref().is_some_and(|span| *span.end() >= from))
            && self.to.is_none_or(|to| span.as_ref().is_some_and(|span| *span.start() <= to))
    }
}

/// What to look for. Start from [`top`](Self::top).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Search {
    /// The most results for each query.
    pub top: usize,
    /// It applies before the best are chosen.
    pub filter: Filter,
    /// Results that are less similar are left out.
    pub min_similarity: Option<f32>,
    /// Whether the best thousand are put in order again by their k-reciprocal neighbours.
    pub rerank: bool,
}

impl Search {
    /// The `top` best, of all rows.
    pub fn top(top: usize) -> Self {
        Self { top, filter: Filter::default(), min_similarity: None, rerank: false }
    }

    fn wanted(&self) -> usize {
        if self.rerank { self.top.max(RERANKED) } else { self.top }
    }
}

/// A row, apart from its gallery.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Found {
    /// Where it came from.
    pub source: String,
    /// Its cosine with the query. A row that was listed, and not searched for, has NaN.
    pub similarity: f32,
    /// As in [`Details`].
    pub camera: Option<String>,
    /// As in [`Details`].
    pub time: Option<SystemTime>,
    /// As in [`Details`].
    pub visit: Option<[SystemTime; 2]>,
    /// As in [`Details`].
    pub track: Option<i64>,
    /// As in [`Details`].
    pub file: Option<FileStamp>,
    /// As in [`Row`].
    pub embedded_before: Option<SystemTime>,
    /// The file that holds it, if it was found in one.
    pub gallery: Option<PathBuf>,
}

impl From<Row<'_>> for Found {
    fn from(Row { source, details, embedded_before, .. }: Row) -> Self {
        let (Details { time, visit, track, file, .. }, camera) = (details, details.camera.map(String::from));
        Self {
            source: source.into(),
            similarity: f32::NAN,
            camera,
            time,
            visit,
            track,
            file,
            embedded_before,
            gallery: None,
        }
    }
}

/// Each query's best results so far, from any number of galleries.
pub(crate) struct Results<'a> {
    queries: &'a [f32],
    search: &'a Search,
    /// The embeddings are kept only for re-ranking.
    best: Vec<Vec<(Found, Vec<f32>)>>,
}

impl<'a> Results<'a> {
    pub fn new(queries: &'a [f32], dimension: usize, search: &'a Search) -> Result<Self> {
        super::check_queries(queries, dimension)?;
        if search.filter.from.zip(search.filter.to).is_some_and(|(from, to)| from > to) {
            return Err(Error::InvalidInput("the time range ends before it starts".into()));
        }
        Ok(Self { queries, search, best: vec![Vec::new(); queries.len() / dimension] })
    }

    /// Takes the best of the rows that `is_admitted` marks.
    pub fn add(&mut self, gallery: &Gallery, is_admitted: &[bool]) {
        let (wanted, admitted) = (self.search.wanted(), is_admitted.iter().filter(|&&is_admitted| is_admitted).count());
        let (mut open, mut count) = (Vec::from_iter(0..self.best.len()), wanted.min(admitted));
        while !open.is_empty() && count > 0 {
            let queries = open.iter().flat_map(|&query| self.queries.chunks(gallery.dimension()).nth(query));
            let found = gallery.top(&queries.flatten().copied().collect::<Vec<_>>(), is_admitted, count);
            let mut found = found.into_iter();
            open.retain(|&query| !self.take(query, gallery, &found.next().unwrap_or_default(), count == admitted));
            count = count.saturating_mul(GROWTH).min(admitted);
        }
    }

    /// Does nothing, and returns false, if rows beyond these could matter.
    fn take(&mut self, query: usize, gallery: &Gallery, rows: &[(f32, usize)], are_all: bool) -> bool {
        let (best, wanted) = (&mut self.best[query], self.search.wanted());
        let last_kept = best.get(wanted - 1).map(|(last, _)| last.similarity);
        let matters =
            |score: f32| self.search.min_similarity.is_none_or(|least| score >= least) && Some(score) > last_kept;
        let mut visits = HashSet::new();
        let scored =
            rows.iter().take_while(|(score, _)| matters(*score)).map(|&(score, row)| (score, gallery.row(row)));
        let chosen: Vec<_> = scored
            .filter(|(_, row)| row.details.track.and(row.visit()).is_none_or(|visit| visits.insert(visit)))
            .take(wanted)
            .collect();
        if !are_all && chosen.len() < wanted && rows.last().is_some_and(|(score, _)| matters(*score)) {
            return false;
        }
        // Two files hold one row while they are being merged.
        let known: HashSet<_> =
            best.iter().map(|(found, _)| (found.source.clone(), found.similarity.to_bits(), found.time)).collect();
        for (similarity, row) in chosen {
            if !known.contains(&(row.source.into(), similarity.to_bits(), row.details.time)) {
                let embedding = if self.search.rerank { row.embedding.into() } else { Vec::new() };
                best.push((Found { similarity, gallery: gallery.path.clone(), ..row.into() }, embedding));
            }
        }
        best.sort_by(|a, b| b.0.similarity.total_cmp(&a.0.similarity));
        best.truncate(wanted);
        true
    }

    pub fn finish(self) -> Vec<Vec<Found>> {
        let queries = self.queries.chunks((self.queries.len() / self.best.len().max(1)).max(1));
        let in_order = |(mut best, query): (Vec<(Found, Vec<f32>)>, &[f32])| {
            if self.search.rerank {
                let rows: Vec<_> = [query].into_iter().chain(best.iter().map(|(_, row)| row.as_slice())).collect();
                let distances = Neighbourhoods::new(&rows).distances_from(0);
                let mut ranked: Vec<_> = distances[1..].iter().zip(best).collect();
                ranked.sort_by(|a, b| a.0.total_cmp(b.0));
                best = ranked.into_iter().map(|(_, result)| result).collect();
            }
            best.into_iter().take(self.search.top).map(|(found, _)| found).collect()
        };
        self.best.into_iter().zip(queries).map(in_order).collect()
    }
}

impl Gallery {
    /// For each of the embeddings that follow each other in `queries`, the best rows that the search lets through. Of rows
    /// that have a [track](Details::track), only the best of each visit is given.
    pub fn find(&self, queries: &[f32], search: &Search) -> Result<Vec<Vec<Found>>> {
        let mut results = Results::new(queries, self.dimension(), search)?;
        results.add(self, &self.admitted(&search.filter));
        Ok(results.finish())
    }

    /// For each row, whether it is visible and the filter lets it through.
    pub(crate) fn admitted(&self, filter: &Filter) -> Vec<bool> {
        let admits = |row| *filter == Filter::default() || filter.admits(&self.legend.details(self.rows.record(row)));
        self.rows.is_visible().iter().enumerate().map(|(row, &is_visible)| is_visible && admits(row)).collect()
    }
}
