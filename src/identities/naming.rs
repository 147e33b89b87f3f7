//! Gives tracks their people: as soon as they have enough evidence, or once they have ended.

use std::collections::HashSet;

use super::grouping::{self, Group};
use super::track::{Span, Track};
use super::{Identities, MAX_VISITS, Visit};

/// A track that matches nobody is tried this many times, with more evidence each time, before it is a new person. Someone
/// who is walking into view is only half there at first.
const TRIES: usize = 3;

fn group_of(index: usize, track: &Track) -> Option<Group> {
    Some(Group::of_one(index, track.span, track.appearance()?, track.embedding_count()))
}

impl Identities {
    pub(super) fn end_tracks(&mut self, feed: usize, has_ended: impl Fn(&Track) -> bool) {
        let ended: Vec<_> = self.feeds[feed].tracks.extract_if(.., |track| has_ended(track)).collect();
        ended.into_iter().for_each(|track| self.end(track));
    }

    pub(super) fn end(&mut self, mut track: Track) {
        track.keep_recent(0);
        track.motion = None;
        if track.vote.forgets_it_all() || track.vote.forgets_the_rest() {
            track.vote.carry();
            track.person.and_then(|id| self.people.by_id.remove(&id));
            track.erase();
        }
        if track.person.is_none() && track.embedding_count() > 0 {
            return self.waiting.push(track);
        }
        if let Some(person) = track.person.and_then(|id| self.people.by_id.get_mut(&id)) {
            track.take_view(self.options.evidence).inspect(|view| person.views.add(view, ()));
        }
        self.record(&track);
    }

    fn record(&mut self, &Track { id, span, person, vote, .. }: &Track) {
        if let Some(person) = person.and_then(|id| self.people.by_id.get_mut(&id)) {
            person.was_in(span);
        }
        if self.visits.len() >= MAX_VISITS && !self.options.hindsight {
            self.visits.pop_front();
        }
        let (Span { first, last, .. }, camera) = (span, self.feeds[span.camera].name.clone());
        self.visits.push_back(Visit { camera, track: id, first, last, person, is_suppressed: vote.forgets_the_rest() });
    }

    fn recognise(&self, groups: &[Group], threshold: Option<f32>) -> Vec<Option<u64>> {
        let Some(threshold) = threshold.filter(|_| !groups.is_empty()) else { return vec![None; groups.len()] };
        let tracks = self.feeds.iter().flat_map(|feed| &feed.tracks);
        let present: Vec<_> = tracks.filter_map(|track| Some((track.person?, track.span))).collect();
        self.people.recognise(groups, &present, threshold)
    }

    /// Adds `tracks` to a known person or to a new one, and returns the id.
    fn enrol(&mut self, known: Option<u64>, visits: Vec<(Span, Vec<f32>)>) -> u64 {
        self.counts.new_people += u64::from(known.is_none());
        self.counts.returns += visits.len() as u64 - u64::from(known.is_none());
        let id = known.unwrap_or_else(|| self.people.add(visits[0].0.last));
        for (span, appearance) in visits {
            self.people.by_id.entry(id).and_modify(|person| {
                person.views.add(&appearance, ());
                person.last_seen = person.last_seen.max(span.last);
            });
        }
        id
    }

    /// Decides all the tracks that have ended with no person.
    pub(super) fn name_waiting(&mut self, threshold: Option<f32>) {
        let mut tracks = std::mem::take(&mut self.waiting);
        tracks.sort_by_key(|track| (track.span.first, track.span.camera));
        let groups = tracks.iter().enumerate().filter_map(|(index, track)| group_of(index, track)).collect();
        let groups = match threshold {
            Some(threshold) => grouping::join(groups, threshold),
            None => groups,
        };
        for (group, known) in groups.iter().zip(self.recognise(&groups, threshold)) {
            let members = group.members.iter().map(|&index| &tracks[index]);
            let id = self.enrol(known, members.filter_map(|track| Some((track.span, track.appearance()?))).collect());
            group.members.iter().for_each(|&index| tracks[index].person = Some(id));
        }
        tracks.iter().for_each(|track| self.record(track));
    }

    /// Keeps up the people of a frame's tracks, and decides those that have gained enough evidence.
    pub(super) fn name_tracks(&mut self, feed: usize, seen: &[usize], threshold: Option<f32>) {
        if self.options.hindsight {
            return;
        }
        let (evidence, tracks) = (self.options.evidence, &mut self.feeds[feed].tracks);
        // A track that comes back after its person was given to another keeps them, since it began first.
        let (mut by_age, mut given) = (seen.to_vec(), HashSet::new());
        by_age.sort_by_key(|&index| tracks[index].span.first);
        let mut groups = Vec::new();
        for index in by_age {
            let track = &mut tracks[index];
            match track.person.filter(|&id| given.insert(id)).and_then(|id| self.people.by_id.get_mut(&id)) {
                Some(person) => {
                    person.last_seen = person.last_seen.max(track.span.last);
                    track.take_view(TRIES * evidence).inspect(|view| person.views.add(view, ()));
                }
                None => {
                    track.person = None;
                    let is_due = track.embedding_count() >= track.tried_with + evidence;
                    groups.extend(is_due.then(|| group_of(index, track)).flatten());
                }
            }
        }
        for (group, known) in groups.iter().zip(self.recognise(&groups, threshold)) {
            let track = &self.feeds[feed].tracks[group.members[0]];
            let (count, visit) = (track.embedding_count(), (track.span, group.mean.clone()));
            let is_decided = known.is_some() || count >= TRIES * evidence;
            let person = is_decided.then(|| self.enrol(known, vec![visit]));
            let track = &mut self.feeds[feed].tracks[group.members[0]];
            (track.person, track.tried_with) = (person, if is_decided { 0 } else { count });
        }
        self.trim_people();
    }
}
