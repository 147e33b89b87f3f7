//! `identify --live`: decides as the frames come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use reid_engine::{Engine, Identities, Policy};

use super::people_file::PeopleFile;
use super::report::{Report, shown_id};
use super::{Arguments, sighting};
use crate::inputs::boxes::Camera;
use crate::outcome::is_closed_pipe;
use crate::pipeline::live::{Consumer, LiveFrame, Run};
use crate::terminal::note;
use reid_engine::source::Place;

const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// The file is saved again before this many new ids have been given, so a crash never makes one mean two people.
const RESERVED_IDS: u32 = 10_000;

struct Following<'a> {
    cameras: &'a [Camera],
    identities: Identities,
    file: &'a PeopleFile<'a>,
    report: &'a mut Report,
    policy: Option<Arc<Policy>>,
    have_ids: Vec<bool>,
    /// When the file was last saved, and how many new people there had been.
    saved: Option<(Instant, u64)>,
}

impl Consumer for Following<'_> {
    fn take(&mut self, LiveFrame { camera, time, policy, rows, .. }: LiveFrame) -> Result<()> {
        if let Some(policy) = policy.filter(|new| self.policy.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new))) {
            self.identities.hide(&policy)?;
            (self.policy, self.saved) = (Some(policy), None);
        }
        let sightings: Vec<_> = rows.iter().map(|(row, result)| sighting(&row.place, result.as_ref())).collect();
        let (name, had_threshold) = (&self.cameras[camera].name, self.identities.threshold().is_some());
        let found = self.identities.update(name, time, &sightings)?;
        self.identities.take_visits();
        if let Some(threshold) = self.identities.threshold().filter(|_| !had_threshold) {
            note(format!("measured a threshold of {threshold:.3}, so people are matched from now on"));
        }
        let new_people = self.identities.statistics().new_people;
        let is_recent =
            |(at, before): (Instant, u64)| at.elapsed() < SAVE_INTERVAL && new_people - before < RESERVED_IDS.into();
        if !self.saved.is_some_and(is_recent) {
            self.file.save(&self.identities, RESERVED_IDS)?;
            self.saved = Some((Instant::now(), new_people));
        }

        self.have_ids[camera] |= rows.iter().any(|(row, _)| row.place.id >= 0);
        for ((row, _), identity) in rows.iter().zip(found).filter(|(_, identity)| !identity.is_suppressed) {
            let place = Place { id: shown_id(identity.track, self.have_ids[camera]), ..row.place };
            self.report.add(name, time, place, identity.person)?;
        }
        self.report.flush()
    }

    fn figures(&self) -> serde_json::Value {
        serde_json::json!(self.identities.statistics())
    }
}

/// Says too whether anything failed.
pub fn run(
    arguments: &Arguments,
    cameras: &[Camera],
    engine: &mut Engine,
    file: &PeopleFile,
    report: &mut Report,
) -> Result<(Identities, bool)> {
    let identities = file.open(&arguments.options())?;
    if identities.threshold().is_none() {
        note(
            "warning: nobody is matched until a threshold has been measured from people who are in view together; \
             `adapt --centre` stores one, or give --threshold",
        );
    }
    let mut following = Following {
        cameras,
        identities,
        file,
        report,
        policy: None,
        have_ids: vec![false; cameras.len()],
        saved: None,
    };
    let run = Run { cameras, flags: &arguments.live, box_flags: &arguments.box_flags, timing: arguments.timing };
    let has_faults = match run.go(engine, &mut following) {
        // The people are still to be saved.
        Err(cause) if is_closed_pipe(&cause) => false,
        ending => ending?.has_faults,
    };
    following.identities.settle();
    Ok((following.identities, has_faults))
}
