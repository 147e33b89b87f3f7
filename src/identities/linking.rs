//! Links boxes that have no ids into tracks, by overlap and appearance.

use super::track::{Track, are_unlike};
use crate::engine::BoundingBox;
use crate::similarity::{add_scaled, similarity, unit};

/// A track that has had no box for more frames than this takes no more.
const LONGEST_GAP: u64 = 10;
const LEAST_OVERLAP: f32 = 0.2;
/// With this much overlap in the very next frame, a box is the track's however it looks. It may be half hidden.
const SURE_OVERLAP: f32 = 0.5;
/// How much overlap makes up for looking as unlike as the most alike strangers do.
const APPEARANCE_WEIGHT: f32 = 0.5;
/// The share that the newest box has in a track's pace, and in its look.
const PACE_GAIN: f32 = 0.3;
const LOOK_GAIN: f32 = 0.1;

/// Where a track is going, and how it has looked of late.
#[derive(Debug)]
pub(super) struct Motion {
    area: BoundingBox,
    frame: u64,
    /// In pixels a frame.
    pace: [f32; 2],
    look: Option<Vec<f32>>,
}

fn centre(area: BoundingBox) -> [f32; 2] {
    [area.left.midpoint(area.right), area.top.midpoint(area.bottom)]
}

impl Motion {
    pub fn new(area: BoundingBox, frame: u64) -> Self {
        Self { area, frame, pace: [0.0; 2], look: None }
    }

    fn expected_at(&self, frame: u64) -> BoundingBox {
        let (BoundingBox { left, top, right, bottom }, [x, y]) =
            (self.area, self.pace.map(|pace| pace * (frame - self.frame) as f32));
        BoundingBox::from_corners(left + x, top + y, right + x, bottom + y)
    }

    pub fn follow(&mut self, area: BoundingBox, frame: u64, embedding: Option<&[f32]>) {
        let frames = (frame - self.frame).max(1) as f32;
        for ((pace, new), old) in self.pace.iter_mut().zip(centre(area)).zip(centre(self.area)) {
            *pace += PACE_GAIN * ((new - old) / frames - *pace);
        }
        (self.area, self.frame) = (area, frame);
        if let Some(embedding) = embedding {
            let look = self.look.get_or_insert_with(|| embedding.into());
            look.iter_mut().for_each(|value| *value *= 1.0 - LOOK_GAIN);
            add_scaled(look, LOOK_GAIN, embedding);
        }
    }
}

/// For each box, the index of the track that it continues. The best pairs are made first.
pub(super) fn link(
    tracks: &[Track],
    boxes: &[(BoundingBox, Option<&[f32]>)],
    frame: u64,
    threshold: Option<f32>,
) -> Vec<Option<usize>> {
    let mut pairs = Vec::new();
    for (track, motion) in tracks.iter().enumerate().filter_map(|(index, track)| Some((index, track.motion.as_ref()?)))
    {
        let gap = frame - motion.frame;
        if gap > LONGEST_GAP {
            continue;
        }
        let (expected, look) = (motion.expected_at(frame), motion.look.as_deref().map(unit));
        for (index, &(area, embedding)) in boxes.iter().enumerate() {
            let overlap = expected.overlap(area);
            if overlap <= LEAST_OVERLAP {
                continue;
            }
            let score = look.as_deref().zip(embedding).map(|(look, embedding)| similarity(look, embedding));
            let is_unlike = score.zip(threshold).is_some_and(|(score, threshold)| are_unlike(score, threshold));
            if !is_unlike || (gap == 1 && overlap > SURE_OVERLAP) {
                let scale = (1.0 - threshold.unwrap_or(0.5)).max(f32::EPSILON);
                let unlikeness = score.map_or(1.0, |score| (1.0 - score) / scale);
                pairs.push((overlap - APPEARANCE_WEIGHT * unlikeness, track, index));
            }
        }
    }
    pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut owners, mut is_taken) = (vec![None; boxes.len()], vec![false; tracks.len()]);
    for (_, track, index) in pairs {
        if owners[index].is_none() && !is_taken[track] {
            (owners[index], is_taken[track]) = (Some(track), true);
        }
    }
    owners
}
