//! Names failed inputs on stderr. A cause that keeps coming back is counted, so that it does not bury the others.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::terminal::note;

const MOST_NAMED_FOR_A_CAUSE: usize = 10;
/// Later ones count as one, since a cause can quote its input and a stream never ends.
const MOST_CAUSES: usize = 1000;

#[derive(Default)]
struct Repeats {
    count: usize,
    last: String,
}

/// By the cause without its numbers, since "there is no frame 167" and "there is no frame 168" are one fault.
fn by_cause() -> MutexGuard<'static, BTreeMap<String, Repeats>> {
    static BY_CAUSE: Mutex<BTreeMap<String, Repeats>> = Mutex::new(BTreeMap::new());
    BY_CAUSE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn report_failure(input: impl Display, cause: &str) {
    let mut by_cause = by_cause();
    let kind = Some(cause.replace(|c: char| c.is_ascii_digit(), ""));
    let kind = kind.filter(|kind| by_cause.len() < MOST_CAUSES || by_cause.contains_key(kind));
    let repeats = by_cause.entry(kind.unwrap_or_default()).or_default();
    *repeats = Repeats { count: repeats.count + 1, last: format!("{input}: {cause}") };
    if repeats.count <= MOST_NAMED_FOR_A_CAUSE {
        note(format!("error: {}", repeats.last));
    }
}

/// Prints a line for each cause whose failures were not all named, and starts counting afresh.
pub fn sum_up_failures() {
    for Repeats { count, last } in std::mem::take(&mut *by_cause()).into_values() {
        match count.saturating_sub(MOST_NAMED_FOR_A_CAUSE) {
            0 => {}
            1 => note(format!("error: {last}")),
            unnamed => note(format!("error: {unnamed} more failed in the same way, and the last was {last}")),
        }
    }
}
