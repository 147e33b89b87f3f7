//! Times as seconds since 1970, which is how the C and Python libraries take and give them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result};

/// Galleries hold times up to the year 2261. A later one is most likely a count of milliseconds.
const LATEST: f64 = 9.2e9;

/// It is an error if `seconds` is not a number, or is too far from 1970 to be stored.
pub fn from_seconds(seconds: f64) -> Result<SystemTime> {
    let distance = Duration::try_from_secs_f64(seconds.abs()).ok().filter(|_| seconds.abs() < LATEST);
    let time =
        distance.and_then(|by| if seconds < 0.0 { UNIX_EPOCH.checked_sub(by) } else { UNIX_EPOCH.checked_add(by) });
    time.ok_or_else(|| Error::InvalidInput(format!("{seconds} is not a time in seconds since 1970")))
}

/// Undoes [`from_seconds`].
pub fn to_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).map_or_else(|before| -before.duration().as_secs_f64(), |after| after.as_secs_f64())
}
