//! Rows with cameras and times: adding, finding, listing and expiring them, in a gallery or in a folder of galleries.

use std::ffi::{CString, c_char};
use std::time::SystemTime;

use reid_engine::internal::unix_time;
use reid_engine::{Archive, Details, Filter, Found, Gallery, Removal, Result, Search};

use crate::arguments::{array, free, handle_output, output, path, required, text};
use crate::engine::ReidEngine;
use crate::gallery::ReidGallery;
use crate::status::{ReidStatus, c_string, guard};

/// Which rows count. Zeros let all through. Times are in seconds since 1970, and leave out rows that have none.
#[repr(C)]
pub struct ReidFilter {
    pub cameras: *const *const c_char,
    pub camera_count: usize,
    pub from: f64,
    pub to: f64,
}

/// What to look for. Start from zeros, and set `top`.
#[repr(C)]
pub struct ReidSearch {
    /// The most results for each query. Of rows that have a track, only the best of each visit is given.
    pub top: usize,
    /// It applies before the best are chosen.
    pub filter: ReidFilter,
    /// Results that are less similar are left out, unless this is 0.
    pub min_similarity: f32,
    /// Whether the best thousand are put in order again by their k-reciprocal neighbours.
    pub rerank: bool,
}

/// A row that was found or listed. A text that it lacks is NULL, a time 0, and a track -1.
#[repr(C)]
pub struct ReidRow {
    pub source: *const c_char,
    /// Its cosine with the query, or NaN if it was listed.
    pub similarity: f32,
    pub camera: *const c_char,
    /// When its picture was taken, in seconds since 1970.
    pub time: f64,
    /// When its track began and ended, if it is one of a few rows that stand for all of it.
    pub first: f64,
    pub last: f64,
    pub track: i64,
    /// The file that holds it.
    pub gallery: *const c_char,
}

/// A list of rows for each query.
pub struct ReidRows {
    of_queries: Vec<Vec<ReidRow>>,
    _texts: Vec<CString>,
}

fn time_unless_zero(seconds: f64) -> Result<Option<SystemTime>> {
    (seconds != 0.0).then(|| unix_time::from_seconds(seconds)).transpose()
}

/// Its pointers must be as the header asks.
unsafe fn filter_of(given: Option<&ReidFilter>) -> Result<Filter> {
    let mut filter = Filter::default();
    let Some(given) = given else { return Ok(filter) };
    // SAFETY: the caller's promise.
    for &camera in unsafe { array(given.cameras, given.camera_count, "cameras") }? {
        // SAFETY: the caller's promise.
        filter.cameras.push(required(unsafe { text(camera, "cameras") }?, "cameras")?.into());
    }
    (filter.from, filter.to) = (time_unless_zero(given.from)?, time_unless_zero(given.to)?);
    Ok(filter)
}

/// Its pointers must be as the header asks.
unsafe fn search_of(given: Option<&ReidSearch>) -> Result<Search> {
    let given = required(given, "search")?;
    let mut search = Search::top(given.top);
    // SAFETY: the caller's promise.
    search.filter = unsafe { filter_of(Some(&given.filter)) }?;
    (search.min_similarity, search.rerank) = (Some(given.min_similarity).filter(|&least| least != 0.0), given.rerank);
    Ok(search)
}

/// `rows` must be as the header asks.
unsafe fn give_rows(rows: *mut *mut ReidRows, find: impl FnOnce() -> Result<Vec<Vec<Found>>>) -> ReidStatus {
    guard(|| {
        // SAFETY: the caller's promise.
        let (rows, mut texts) = (unsafe { handle_output(rows, "rows") }?, Vec::new());
        let mut kept = |text: Option<&str>| {
            texts.extend(text.map(c_string));
            text.and(texts.last()).map_or(std::ptr::null(), |text| text.as_ptr())
        };
        let mut owned = |found: &Found| {
            let [first, last] = found.visit.map_or([0.0; 2], |visit| visit.map(unix_time::to_seconds));
            ReidRow {
                source: kept(Some(&found.source)),
                similarity: found.similarity,
                camera: kept(found.camera.as_deref()),
                time: found.time.map_or(0.0, unix_time::to_seconds),
                first,
                last,
                track: found.track.unwrap_or(-1),
                gallery: kept(found.gallery.as_deref().and_then(|path| path.to_str())),
            }
        };
        let of_queries = find()?.iter().map(|found| found.iter().map(&mut owned).collect()).collect();
        *rows = Box::into_raw(Box::new(ReidRows { of_queries, _texts: texts }));
        Ok(())
    })
}

/// As `reid_gallery_add`, for a row that has a `camera` (or NULL), a `time` (or 0) and a `track` (or -1).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_add_with(
    gallery: Option<&ReidGallery>,
    source: *const c_char,
    embedding: *const f32,
    camera: *const c_char,
    time: f64,
    track: i64,
) -> ReidStatus {
    let add = |gallery: &mut Gallery| {
        // SAFETY: the header's rules.
        let (source, embedding, camera) = unsafe {
            (text(source, "source")?, array(embedding, gallery.dimension(), "embedding")?, text(camera, "camera")?)
        };
        let mut details = Details::default();
        (details.camera, details.time, details.track) =
            (camera, time_unless_zero(time)?, Some(track).filter(|&id| id >= 0));
        gallery.add_with(required(source, "source")?, embedding, &details).map(drop)
    };
    guard(|| required(gallery, "gallery")?.0.write(add))
}

/// As `reid_gallery_search`, among the rows that the search lets through.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_find(
    gallery: Option<&ReidGallery>,
    queries: *const f32,
    query_count: usize,
    search: Option<&ReidSearch>,
    rows: *mut *mut ReidRows,
) -> ReidStatus {
    // SAFETY: the header's rules.
    let find = |gallery: &Gallery| unsafe {
        gallery.find(array(queries, query_count.saturating_mul(gallery.dimension()), "queries")?, &search_of(search)?)
    };
    // SAFETY: the header's rules.
    unsafe { give_rows(rows, || required(gallery, "gallery")?.0.read(find)) }
}

/// Lists the rows that `filter` lets through, or all if it is NULL, as those of query 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_rows(
    gallery: Option<&ReidGallery>,
    filter: Option<&ReidFilter>,
    rows: *mut *mut ReidRows,
) -> ReidStatus {
    let list = |gallery: &Gallery| {
        // SAFETY: the header's rules.
        let filter = unsafe { filter_of(filter) }?;
        Ok(vec![gallery.rows().filter(|row| filter.admits(&row.details)).map(Found::from).collect()])
    };
    // SAFETY: the header's rules.
    unsafe { give_rows(rows, || required(gallery, "gallery")?.0.read(list)) }
}

/// Removes the rows that `filter` (or NULL) lets through and that are from `before`, and gives how many there were. A row
/// with no time counts from when it was first saved. The file does not change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_expire(
    gallery: Option<&ReidGallery>,
    before: f64,
    filter: Option<&ReidFilter>,
    dropped: *mut usize,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (filter, dropped, before) =
            unsafe { (filter_of(filter)?, output(dropped, 1, "dropped")?, unix_time::from_seconds(before)?) };
        dropped[0].write(required(gallery, "gallery")?.0.write(|gallery| Ok(gallery.expire(before, &filter)))?);
        Ok(())
    })
}

/// As `reid_gallery_find`, over the galleries in the folder at `path`, which are read one at a time. The people in the
/// engine's policy are never found. It fails if any gallery does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_archive_find(
    engine: Option<&ReidEngine>,
    path: *const c_char,
    queries: *const f32,
    query_count: usize,
    search: Option<&ReidSearch>,
    rows: *mut *mut ReidRows,
) -> ReidStatus {
    let find = || {
        let service = &required(engine, "engine")?.service;
        let values = query_count.saturating_mul(service.model().dimension());
        // SAFETY: the header's rules.
        let (path, queries, search) =
            unsafe { (self::path(path), array(queries, values, "queries")?, search_of(search)?) };
        service.search_archive(&Archive::open(required(path, "path")?)?, queries, &search)?.whole()
    };
    // SAFETY: the header's rules.
    unsafe { give_rows(rows, find) }
}

/// As `reid_gallery_expire`, but it rewrites the gallery at `path`, or those in that folder, each whole or not at all. If
/// some fail, the others are still rewritten.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_archive_expire(
    path: *const c_char,
    before: f64,
    filter: Option<&ReidFilter>,
    dropped: *mut usize,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (path, filter, dropped) = unsafe { (self::path(path), filter_of(filter)?, output(dropped, 1, "dropped")?) };
        let removal = Removal::Before(unix_time::from_seconds(before)?, &filter);
        dropped[0].write(Archive::open(required(path, "path")?)?.remove(removal, false, |_, _| {})?.whole()?.dropped);
        Ok(())
    })
}

/// A query's row at `rank`, which is 0 for the best, or NULL if there is none. It is valid as long as `rows`.
#[unsafe(no_mangle)]
pub extern "C" fn reid_rows_get(rows: Option<&ReidRows>, query: usize, rank: usize) -> Option<&ReidRow> {
    rows?.of_queries.get(query)?.get(rank)
}

/// Frees a list of rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_rows_free(rows: *mut ReidRows) {
    // SAFETY: the header's rules.
    unsafe { free(rows) }
}
