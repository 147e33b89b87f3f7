//! The ten-split protocol of the small data sets. Each split tests half of the people, drawn with a fixed seed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Item, Trial};

const SPLITS: u64 = 10;

/// Ordering by a specified hash, unlike a library's shuffle, gives the same splits in every release.
fn shuffled(values: impl IntoIterator<Item = usize>, split: u64) -> Vec<usize> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by_key(|&value| xxh3_64_with_seed(&(value as u64).to_le_bytes(), split));
    values
}

fn tested_half(people: impl IntoIterator<Item = usize>, split: u64) -> BTreeSet<usize> {
    let people = shuffled(people, split);
    people[people.len() / 2..].iter().copied().collect()
}

/// Queries from the first view, against the second view's tested people and its distractors.
pub fn two_views(items: &[Item], first: Range<usize>, second: Range<usize>, both_ways: bool) -> Vec<Trial> {
    let people_in = |view: &Range<usize>| view.clone().map(|item| items[item].person).collect::<BTreeSet<_>>();
    let shared = &people_in(&first) & &people_in(&second);
    let mut trials = Vec::new();
    for split in 0..SPLITS {
        let tested = tested_half(shared.iter().copied(), split);
        let is_tested = |item: &usize| tested.contains(&items[*item].person);
        let is_distractor = |item: &usize| !shared.contains(&items[*item].person);
        for (from, to) in [(&first, &second), (&second, &first)].into_iter().take(if both_ways { 2 } else { 1 }) {
            let gallery = to.clone().filter(|item| is_tested(item) || is_distractor(item)).collect();
            trials.push(Trial { queries: from.clone().filter(is_tested).collect(), gallery });
        }
    }
    trials
}

/// One image of each tested person as the query, and another in the gallery.
pub fn image_pairs(items: &[Item]) -> Vec<Trial> {
    let mut by_person = BTreeMap::<_, Vec<_>>::new();
    items.iter().enumerate().for_each(|(index, item)| by_person.entry(item.person).or_default().push(index));
    by_person.retain(|_, images| images.len() >= 2);
    let trial = |split| {
        let tested = tested_half(by_person.keys().copied(), split).into_iter();
        let drawn = tested.map(|person| shuffled(by_person[&person].iter().copied(), split));
        let (queries, gallery) = drawn.map(|images| (images[0], images[1])).unzip();
        Trial { queries, gallery }
    };
    (0..SPLITS).map(trial).collect()
}
