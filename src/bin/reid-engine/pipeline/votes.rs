//! Forgets whole tracks: a policy misses some of a person's crops, but seldom most of a track's.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use reid_engine::{Engine, Policy, TrackVote};

use crate::pipeline::Spool;
use crate::record::{Embedded, Origin, Sink};
use reid_engine::source::Place;

/// A live track's count is dropped after this many frames without it.
const FRAMES_REMEMBERED: usize = 1000;

fn is_match(result: &Embedded) -> bool {
    matches!(result, Embedded::Suppressed | Embedded::Row { matched_policy: true, .. })
}

/// A row that went through the forget adapter is unmatchable already.
fn is_matchable(result: &Embedded) -> bool {
    result.row().is_some() && !is_match(result)
}

/// Holds back a recording's rows until every track has been seen whole.
pub struct HeldRows {
    spool: Spool,
    rows: Vec<(Rc<str>, Option<Place>, Embedded)>,
    first_policy: Arc<Policy>,
}

impl HeldRows {
    /// There are none unless the engine's policy decides by track.
    pub fn for_policy_of(engine: &Engine) -> Result<Option<Self>> {
        let start =
            |first_policy| Ok(Self { spool: Spool::new(engine.model().dimension())?, rows: Vec::new(), first_policy });
        engine.policy().filter(|policy| !policy.has_one_mean()).map(start).transpose()
    }

    pub fn hold(&mut self, origin: Origin, result: &Embedded) -> Result<()> {
        let same = self.rows.last().map(|(source, ..)| source.clone()).filter(|source| **source == *origin.source);
        self.rows.push((same.unwrap_or_else(|| origin.source.into()), origin.place, self.spool.keep(result)?));
        Ok(())
    }

    /// Gives `sink` every row, judged by the policy as it is now, and returns the indices of those that it suppressed.
    pub fn release(mut self, engine: &mut Engine, domain: Option<&str>, sink: &mut Sink) -> Result<Vec<usize>> {
        engine.refresh_policy()?;
        let newer = engine.policy().filter(|policy| !Arc::ptr_eq(policy, &self.first_policy));
        let (mut votes, mut are_late_matches) = (HashMap::<_, TrackVote>::new(), Vec::new());
        let track = |place: &Option<Place>| place.map(|place| place.id).filter(|&id| id >= 0);
        let mut refill = self.spool.replay()?;
        for (_, place, result) in &self.rows {
            let result = refill(result)?;
            let judge = |(policy, row): (&Arc<Policy>, _)| policy.matches(engine.model(), domain, row);
            let is_late_match = newer.as_ref().zip(result.row()).map_or(Ok(false), judge)?;
            if let Some(id) = track(place).filter(|_| result.error().is_none()) {
                votes.entry(id).or_default().add(is_late_match || is_match(&result));
            }
            are_late_matches.push(is_late_match);
        }
        drop(refill);

        let (mut refill, mut suppressed) = (self.spool.replay()?, Vec::new());
        for (index, ((source, place, result), is_late_match)) in self.rows.iter().zip(are_late_matches).enumerate() {
            let result = refill(result)?;
            let is_outvoted = track(place).and_then(|id| votes.get(&id)).is_some_and(TrackVote::forgets_it_all);
            let goes = is_matchable(&result) && (is_late_match || is_outvoted);
            suppressed.extend(goes.then_some(index));
            sink(Origin::new(source, *place), if goes { &Embedded::Suppressed } else { &result })?;
        }
        Ok(suppressed)
    }
}

/// In a live run the rows so far have gone out, so only the rest of a track can be forgotten.
#[derive(Default)]
pub struct LiveVotes {
    policy: Option<Arc<Policy>>,
    /// With the frame that each track was last seen in.
    votes: HashMap<i64, (TrackVote, usize)>,
}

impl LiveVotes {
    /// Suppresses those of one frame's results whose tracks have matched often enough.
    pub fn judge<'a>(&mut self, policy: Option<Arc<Policy>>, results: impl Iterator<Item = (Place, &'a mut Embedded)>) {
        let Some(policy) = policy.filter(|policy| !policy.has_one_mean()) else { return };
        if self.policy.replace(policy.clone()).is_some_and(|old| !Arc::ptr_eq(&old, &policy)) {
            // What the old policy did not match says nothing about someone who has just been added.
            self.votes.retain(|_, (vote, _)| vote.forgets_the_rest());
        }
        let mut frame = None;
        for (place, result) in results.filter(|(place, result)| place.id >= 0 && result.error().is_none()) {
            let (vote, seen) = self.votes.entry(place.id).or_default();
            vote.add(is_match(result));
            (*seen, frame) = (place.frame, Some(place.frame));
            if vote.forgets_the_rest() && is_matchable(result) {
                *result = Embedded::Suppressed;
            }
        }
        frame.inspect(|frame| self.votes.retain(|_, (_, seen)| frame - *seen <= FRAMES_REMEMBERED));
    }
}
