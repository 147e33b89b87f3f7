//! The people who are remembered, each by a few views.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::grouping::Group;
use super::track::Span;
use crate::similarity::similarity;
use crate::views::Views;

const MOST_VIEWS: usize = 8;

#[derive(Debug)]
pub(super) struct Person {
    pub views: Views<()>,
    pub last_seen: SystemTime,
    /// For each camera, from the start of the first visit that has ended to the end of the last.
    presence: Vec<Span>,
}

impl Person {
    pub fn new(last_seen: SystemTime) -> Self {
        Self { views: Views::new(MOST_VIEWS), last_seen, presence: Vec::new() }
    }

    /// The best view alone would favour whoever has the most, and the mean alone would hide a second look.
    fn score(&self, appearance: &[f32]) -> f32 {
        let scores = self.views.directions().map(|view| similarity(view, appearance));
        let (best, sum, count) = scores.fold((-1.0f32, 0.0, 0.0), |(best, sum, n), x| (best.max(x), sum + x, n + 1.0));
        best.midpoint(sum / count)
    }

    pub fn was_in(&mut self, span: Span) {
        self.last_seen = self.last_seen.max(span.last);
        match self.presence.iter_mut().find(|known| known.camera == span.camera) {
            Some(known) => (known.first, known.last) = (known.first.min(span.first), known.last.max(span.last)),
            None => self.presence.push(span),
        }
    }
}

#[derive(Debug)]
pub(super) struct People {
    pub by_id: BTreeMap<u64, Person>,
    pub next_id: u64,
}

impl People {
    pub fn add(&mut self, last_seen: SystemTime) -> u64 {
        self.by_id.insert(self.next_id, Person::new(last_seen));
        self.next_id += 1;
        self.next_id - 1
    }

    /// For each group, the person that it shows. The best pairs are made first, and nobody is given to a group that was in
    /// a camera together with them. `present` has their visits that go on.
    pub fn recognise(&self, groups: &[Group], present: &[(u64, Span)], threshold: f32) -> Vec<Option<u64>> {
        let mut pairs = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let scores = self.by_id.iter().map(|(&id, person)| (person.score(&group.mean), index, id));
            pairs.extend(scores.filter(|&(score, _, id)| score > threshold && !group.meets(&self.by_id[&id].presence)));
        }
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut found, mut taken) = (vec![None; groups.len()], BTreeMap::<_, Vec<_>>::new());
        present.iter().for_each(|&(id, span)| taken.entry(id).or_default().push(span));
        for (_, index, id) in pairs {
            let spans = taken.entry(id).or_default();
            if found[index].is_none() && !groups[index].meets(spans) {
                spans.extend(&groups[index].spans);
                found[index] = Some(id);
            }
        }
        found
    }

    /// Forgets those who were last seen before `cutoff`, and then those seen longest ago until there are at most `most`.
    pub fn trim(&mut self, cutoff: Option<SystemTime>, most: usize) {
        self.by_id.retain(|_, person| cutoff.is_none_or(|cutoff| person.last_seen >= cutoff));
        if let Some(excess) = self.by_id.len().checked_sub(most).filter(|&excess| excess > 0) {
            let mut by_age: Vec<_> = self.by_id.iter().map(|(&id, person)| (person.last_seen, id)).collect();
            by_age.select_nth_unstable(excess - 1);
            by_age[..excess].iter().for_each(|(_, id)| drop(self.by_id.remove(id)));
        }
    }

    /// What comes next is other footage, whose times say nothing about who was with whom in this.
    pub fn clear_presence(&mut self) {
        self.by_id.values_mut().for_each(|person| person.presence.clear());
    }
}
