//! Galleries, and their matches.

use std::ffi::{CString, c_char};

use reid_engine::{Gallery, SharedGallery};

use crate::arguments::{array, free, handle_output, output, path, required, text};
use crate::engine::ReidEngine;
use crate::status::{ReidStatus, c_string, guard};

/// Embeddings to search, each with a source: any text, such as a track's id. Any number of threads may use it at once.
/// The people in its engine's policy are never found, added or saved.
pub struct ReidGallery(pub(crate) SharedGallery);

/// A gallery row that a search found.
#[repr(C)]
pub struct ReidMatch {
    pub source: *const c_char,
    /// Its cosine with the query.
    pub similarity: f32,
}

/// The result of a search.
pub struct ReidMatches {
    of_queries: Vec<Vec<ReidMatch>>,
    _sources: Vec<CString>,
}

/// Opens the gallery file at `path`, or an empty gallery if that is NULL. It is searched on the engine's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_open(
    engine: Option<&ReidEngine>,
    path: *const c_char,
    gallery: *mut *mut ReidGallery,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (gallery, path) = unsafe { (handle_output(gallery, "gallery")?, self::path(path)) };
        let service = &required(engine, "engine")?.service;
        *gallery = Box::into_raw(Box::new(ReidGallery(service.open_gallery(path)?)));
        Ok(())
    })
}

/// Frees a gallery, without saving it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_free(gallery: *mut ReidGallery) {
    // SAFETY: the header's rules.
    unsafe { free(gallery) }
}

/// Gives the number of rows that a search can find.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_size(gallery: Option<&ReidGallery>, rows: *mut usize) -> ReidStatus {
    guard(|| {
        let len = required(gallery, "gallery")?.0.read(|gallery| Ok(gallery.len()))?;
        // SAFETY: the header's rules.
        unsafe { output(rows, 1, "rows") }?[0].write(len);
        Ok(())
    })
}

/// Adds one unit-length embedding of `reid_engine_dimension` floats. Many rows may share a source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_add(
    gallery: Option<&ReidGallery>,
    source: *const c_char,
    embedding: *const f32,
) -> ReidStatus {
    let add = |gallery: &mut Gallery| {
        // SAFETY: the header's rules.
        let (source, embedding) =
            unsafe { (text(source, "source")?, array(embedding, gallery.dimension(), "embedding")?) };
        gallery.add(required(source, "source")?, embedding).map(drop)
    };
    guard(|| required(gallery, "gallery")?.0.write(add))
}

/// Removes every row with this source, if there is any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_remove(gallery: Option<&ReidGallery>, source: *const c_char) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let source = required(unsafe { text(source, "source") }?, "source")?;
        required(gallery, "gallery")?.0.write(|gallery| Ok(gallery.remove(source))).map(drop)
    })
}

/// Writes the gallery, whole or not at all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_save(gallery: Option<&ReidGallery>, path: *const c_char) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let path = required(unsafe { self::path(path) }, "path")?;
        required(gallery, "gallery")?.0.read(|gallery| gallery.save(path))
    })
}

/// Finds the `top` most similar rows, exactly, for each of the embeddings that follow each other in `queries`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_gallery_search(
    gallery: Option<&ReidGallery>,
    queries: *const f32,
    query_count: usize,
    top: usize,
    matches: *mut *mut ReidMatches,
) -> ReidStatus {
    let search = |gallery: &Gallery| {
        // SAFETY: the header's rules.
        let queries = unsafe { array(queries, query_count.saturating_mul(gallery.dimension()), "queries") }?;
        let mut sources = Vec::new();
        let mut owned = |found: &reid_engine::Match| {
            sources.push(c_string(found.source));
            ReidMatch { source: sources[sources.len() - 1].as_ptr(), similarity: found.similarity }
        };
        let of_queries =
            gallery.search_many(queries, top)?.iter().map(|rows| rows.iter().map(&mut owned).collect()).collect();
        Ok(ReidMatches { of_queries, _sources: sources })
    };
    guard(|| {
        // SAFETY: the header's rules.
        let matches = unsafe { handle_output(matches, "matches") }?;
        *matches = Box::into_raw(Box::new(required(gallery, "gallery")?.0.read(search)?));
        Ok(())
    })
}

/// A query's match at `rank`, which is 0 for the best, or NULL if there is none. It is valid as long as `matches`.
#[unsafe(no_mangle)]
pub extern "C" fn reid_matches_get(matches: Option<&ReidMatches>, query: usize, rank: usize) -> Option<&ReidMatch> {
    matches?.of_queries.get(query)?.get(rank)
}

/// Frees the result of a search.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_matches_free(matches: *mut ReidMatches) {
    // SAFETY: the header's rules.
    unsafe { free(matches) }
}
