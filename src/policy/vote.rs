//! Decides for a whole track, since a policy misses some of a person's crops and catches some of other people's.

/// One crop in this many must match.
const CROPS_PER_MATCH: u64 = 4;
/// While a track goes on, its first few crops decide nothing.
const LEAST_MATCHES_SO_FAR: u64 = 5;

/// Counts the crops of one track that a [`Policy`](crate::Policy) matched.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrackVote {
    crops: u64,
    matches: u64,
    has_carried: bool,
}

impl TrackVote {
    /// Counts one more crop.
    pub fn add(&mut self, is_match: bool) {
        self.crops += 1;
        self.matches += u64::from(is_match);
        self.has_carried |= self.matches >= LEAST_MATCHES_SO_FAR && self.forgets_it_all();
    }

    pub(crate) fn carry(&mut self) {
        self.has_carried = true;
    }

    /// Whether the rest of a track that goes on is to be forgotten. Once it is, it stays so.
    pub fn forgets_the_rest(&self) -> bool {
        self.has_carried
    }

    /// Whether all of a track that has ended is to be forgotten.
    pub fn forgets_it_all(&self) -> bool {
        self.matches > 0 && self.matches * CROPS_PER_MATCH >= self.crops
    }
}
