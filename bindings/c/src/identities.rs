//! Lasting person ids for a tracker's tracks.

use std::ffi::{CString, c_char};

use reid_engine::internal::unix_time;
use reid_engine::{BoundingBox, Identities, IdentityOptions, Rejection, Result, SharedIdentities, Sighting, Visit};

use crate::arguments::{array, free, handle_output, output, path, required, text};
use crate::engine::ReidEngine;
use crate::frame::ReidBox;
use crate::setting::{ReidSetting, Setting, settings};
use crate::status::{ReidStatus, c_string, guard};

/// Gives each of a tracker's tracks a lasting person id. Any number of threads may use it at once. The people in its
/// engine's policy get no id and are never saved.
pub struct ReidIdentities(SharedIdentities);

/// One person in one frame.
#[repr(C)]
pub struct ReidSighting {
    /// The tracker's id, or -1 if there is none.
    pub track: i64,
    /// `reid_engine_dimension` floats, or NULL if the box was not embedded or its status is not `REID_BOX_OK`.
    pub embedding: *const f32,
    /// Its box, or NULL. That links it to earlier sightings if it has no id, and makes a measured threshold truer.
    pub area: *const ReidBox,
    /// Whether its status was `REID_BOX_SUPPRESSED`.
    pub is_suppressed: bool,
}

/// Whom a sighting shows.
#[repr(C)]
pub struct ReidIdentity {
    /// The tracker's id. A sighting that had none gets its track's from -2 downwards.
    pub track: i64,
    /// The person's id, or 0 while the track has too little evidence or if it is suppressed.
    pub person: u64,
    /// Whether it shows someone whom the policy forgets.
    pub is_suppressed: bool,
}

/// A track that has ended, or the part of one that showed one person.
#[repr(C)]
pub struct ReidVisit {
    pub camera: *const c_char,
    /// The times of its first and last sightings.
    pub first: f64,
    pub last: f64,
    pub identity: ReidIdentity,
}

/// A list of visits.
pub struct ReidVisits(Vec<(ReidVisit, CString)>);

/// Counts since the identities were opened.
#[repr(C)]
pub struct ReidIdentityStatistics {
    /// The people who are remembered now.
    pub people: usize,
    /// The tracks that go on now.
    pub tracks: usize,
    /// The people who were given a new id.
    pub new_people: u64,
    /// The visits that were given the id of an earlier one.
    pub returns: u64,
    /// The times that a track began to show someone else.
    pub splits: u64,
    /// The threshold in use, or NaN while it is still being measured.
    pub threshold: f32,
}

fn apply(options: IdentityOptions, setting: Setting) -> Result<IdentityOptions> {
    Ok(match setting.name {
        "threshold" => options.threshold(setting.number()?),
        "evidence" => options.evidence(setting.number()?),
        "forget_after" => options.forget_after(setting.seconds()?),
        "max_people" => options.max_people(setting.number()?),
        "track_timeout" => options.track_timeout(setting.seconds()?),
        "hindsight" => options.hindsight(setting.flag()?),
        _ => return setting.unknown(),
    })
}

/// Starts with the people that `reid_identities_save` wrote at `path`, or with nobody if that is NULL. The settings are:
///
/// - "threshold": the similarity that one pair of strangers in a thousand reaches. By default it is the one that a centred
///   model stores, or it is measured from tracks that are in view together, and nobody is matched until then.
/// - "evidence": how many embeddings a track needs before it is matched; 10 by default.
/// - "forget_after": the seconds after which someone who has not been seen is forgotten; 86400 by default.
/// - "max_people": past this many, those who were seen longest ago are forgotten; 10000 by default.
/// - "track_timeout": the seconds without a sighting after which a track ends; 5 by default.
/// - "hindsight": if "true", no track is given a person until `reid_identities_settle`, which is more often right.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_identities_open(
    engine: Option<&ReidEngine>,
    path: *const c_char,
    settings: *const ReidSetting,
    setting_count: usize,
    identities: *mut *mut ReidIdentities,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (identities, path, settings) = unsafe {
            (handle_output(identities, "identities")?, self::path(path), self::settings(settings, setting_count)?)
        };
        let options = settings.into_iter().try_fold(IdentityOptions::default(), apply)?;
        let opened = required(engine, "engine")?.service.open_identities(path, &options)?;
        *identities = Box::into_raw(Box::new(ReidIdentities(opened)));
        Ok(())
    })
}

/// Frees the identities, without saving them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_identities_free(identities: *mut ReidIdentities) {
    // SAFETY: the header's rules.
    unsafe { free(identities) }
}

impl ReidSighting {
    /// Its pointers must be as the header asks.
    unsafe fn view(&self, dimension: usize) -> Result<Sighting<'_>> {
        // SAFETY: the caller's promise. Both kinds of box are `repr(C)` with the same fields.
        let area = unsafe { self.area.cast::<BoundingBox>().as_ref() };
        let sighting = area.copied().into_iter().fold(Sighting::of_track(self.track), Sighting::at);
        Ok(match (self.is_suppressed, self.embedding.is_null()) {
            (true, _) => sighting.embedded(Err(Rejection::Suppressed)),
            (false, true) => sighting,
            // SAFETY: the caller's promise.
            (false, false) => sighting.embedded(Ok(unsafe { array(self.embedding, dimension, "embedding") }?)),
        })
    }
}

/// Takes everyone in one frame of a camera, and fills `found` with whom each shows. Call it for empty frames too. `time`
/// is in seconds since 1970.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_identities_update(
    identities: Option<&ReidIdentities>,
    camera: *const c_char,
    time: f64,
    sightings: *const ReidSighting,
    count: usize,
    found: *mut ReidIdentity,
) -> ReidStatus {
    let update = |identities: &mut Identities| {
        // SAFETY: the header's rules.
        let (camera, sightings, found) =
            unsafe { (text(camera, "camera")?, array(sightings, count, "sightings")?, output(found, count, "found")?) };
        // SAFETY: the header's rules.
        let sightings = sightings.iter().map(|sighting| unsafe { sighting.view(identities.dimension()) });
        let sightings = sightings.collect::<Result<Vec<_>>>()?;
        let all = identities.update(required(camera, "camera")?, unix_time::from_seconds(time)?, &sightings)?;
        for (place, one) in found.iter_mut().zip(all) {
            place.write(ReidIdentity {
                track: one.track,
                person: one.person.unwrap_or(0),
                is_suppressed: one.is_suppressed,
            });
        }
        Ok(())
    };
    guard(|| required(identities, "identities")?.0.write(update))
}

/// `visits` must be as the header asks.
unsafe fn list_visits(
    identities: Option<&ReidIdentities>,
    visits: *mut *mut ReidVisits,
    take: fn(&mut Identities) -> Vec<Visit>,
) -> ReidStatus {
    let owned = |visit: Visit| {
        let (camera, [first, last]) = (c_string(&visit.camera), [visit.first, visit.last].map(unix_time::to_seconds));
        let identity =
            ReidIdentity { track: visit.track, person: visit.person.unwrap_or(0), is_suppressed: visit.is_suppressed };
        (ReidVisit { camera: camera.as_ptr(), first, last, identity }, camera)
    };
    guard(|| {
        // SAFETY: the caller's promise.
        let visits = unsafe { handle_output(visits, "visits") }?;
        let taken = required(identities, "identities")?.0.write(|identities| Ok(take(identities)))?;
        *visits = Box::into_raw(Box::new(ReidVisits(taken.into_iter().map(owned).collect())));
        Ok(())
    })
}

/// Gives the visits that have ended and been decided since the last call. Only the latest 50,000 are kept for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_identities_take_visits(
    identities: Option<&ReidIdentities>,
    visits: *mut *mut ReidVisits,
) -> ReidStatus {
    // SAFETY: the header's rules.
    unsafe { list_visits(identities, visits, Identities::take_visits) }
}

/// Ends every track, gives a person to those that have none, and then does what `reid_identities_take_visits` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_identities_settle(
    identities: Option<&ReidIdentities>,
    visits: *mut *mut ReidVisits,
) -> ReidStatus {
    // SAFETY: the header's rules.
    unsafe { list_visits(identities, visits, Identities::settle) }
}

/// The visit at `index`, or NULL past the last. It is valid as long as `visits`.
#[unsafe(no_mangle)]
pub extern "C" fn reid_visits_get(visits: Option<&ReidVisits>, index: usize) -> Option<&ReidVisit> {
    visits?.0.get(index).map(|(visit, _)| visit)
}

/// Frees a list of visits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_visits_free(visits: *mut ReidVisits) {
    // SAFETY: the header's rules.
    unsafe { free(visits) }
}

/// Writes the people, whole or not at all. Whoever opens the file skips the next `reserved_ids`, so that none which is
/// given before the next save is given again after a crash. It is 0 for the last save of a run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_identities_save(
    identities: Option<&ReidIdentities>,
    path: *const c_char,
    reserved_ids: u32,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let path = required(unsafe { self::path(path) }, "path")?;
        required(identities, "identities")?.0.read(|identities| identities.save_reserving(path, reserved_ids))
    })
}

/// Gives what the identities have done, and how much they hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_identities_statistics(
    identities: Option<&ReidIdentities>,
    statistics: *mut ReidIdentityStatistics,
) -> ReidStatus {
    let read = |identities: &Identities| {
        let (counts, threshold) = (identities.statistics(), identities.threshold().unwrap_or(f32::NAN));
        let reid_engine::IdentityStatistics { people, tracks, new_people, returns, splits, .. } = counts;
        // SAFETY: the header's rules.
        unsafe { output(statistics, 1, "statistics") }?[0].write(ReidIdentityStatistics {
            people,
            tracks,
            new_people,
            returns,
            splits,
            threshold,
        });
        Ok(())
    };
    guard(|| required(identities, "identities")?.0.read(read))
}
