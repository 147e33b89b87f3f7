//! Identities that follow their service's policy. Rows cross as the bytes of float32 arrays.

use std::path::PathBuf;

use bytemuck::pod_collect_to_vec;
use pyo3::prelude::*;
use reid_engine::internal::unix_time;
use reid_engine::{BoundingBox, IdentityOptions, Rejection, Result, SharedIdentities, Sighting, Visit};

use crate::engine::seconds;
use crate::errors::detached;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    threshold: Option<f32>,
    evidence: usize,
    forget_after: f64,
    max_people: usize,
    track_timeout: f64,
    hindsight: bool,
}

impl Settings {
    pub fn options(&self) -> Result<IdentityOptions> {
        let options = self.threshold.into_iter().fold(IdentityOptions::default(), IdentityOptions::threshold);
        let options = options.evidence(self.evidence).max_people(self.max_people).hindsight(self.hindsight);
        Ok(options.forget_after(seconds(self.forget_after)?).track_timeout(seconds(self.track_timeout)?))
    }
}

/// A track's id, whether it is suppressed, and its box.
type Seen = (i64, bool, Option<[f32; 4]>);
type Found = (i64, Option<u64>, bool);

#[pyclass(frozen)]
pub struct Identities(pub SharedIdentities);

#[pymethods]
impl Identities {
    /// A row of zeros is no embedding.
    fn update(&self, python: Python, camera: &str, time: f64, seen: Vec<Seen>, rows: &[u8]) -> PyResult<Vec<Found>> {
        let update = |identities: &mut reid_engine::Identities| {
            let rows: Vec<f32> = pod_collect_to_vec(rows);
            let sightings =
                seen.iter().zip(rows.chunks(identities.dimension())).map(|(&(track, is_suppressed, area), row)| {
                    let area =
                        area.map(|[left, top, right, bottom]| BoundingBox::from_corners(left, top, right, bottom));
                    let sighting = area.into_iter().fold(Sighting::of_track(track), Sighting::at);
                    match is_suppressed {
                        true => sighting.embedded(Err(Rejection::Suppressed)),
                        false if row.iter().all(|&value| value == 0.0) => sighting,
                        false => sighting.embedded(Ok(row)),
                    }
                });
            identities.update(camera, unix_time::from_seconds(time)?, &sightings.collect::<Vec<_>>())
        };
        let found = detached(python, || self.0.write(update))?;
        Ok(found.into_iter().map(|one| (one.track, one.person, one.is_suppressed)).collect())
    }

    fn visits(&self, python: Python, settle: bool) -> PyResult<Vec<(String, f64, f64, Found)>> {
        let take = if settle { reid_engine::Identities::settle } else { reid_engine::Identities::take_visits };
        let plain = |Visit { camera, track, first, last, person, is_suppressed, .. }| {
            (camera, unix_time::to_seconds(first), unix_time::to_seconds(last), (track, person, is_suppressed))
        };
        detached(python, || self.0.write(|identities| Ok(take(identities).into_iter().map(plain).collect())))
    }

    fn save(&self, python: Python, path: PathBuf, reserved_ids: u32) -> PyResult<()> {
        detached(python, || self.0.read(|identities| identities.save_reserving(path, reserved_ids)))
    }

    fn statistics(&self, python: Python) -> PyResult<(usize, usize, u64, u64, u64, Option<f32>)> {
        let (counts, threshold) = detached(python, || self.0.read(|all| Ok((all.statistics(), all.threshold()))))?;
        Ok((counts.people, counts.tracks, counts.new_people, counts.returns, counts.splits, threshold))
    }
}
