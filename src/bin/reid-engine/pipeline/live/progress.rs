//! A live run's counts, rates and delays, as lines of the JSON log.

use std::time::{Duration, Instant};

use reid_engine::Counters;
use serde_json::json;

use crate::inputs::boxes::Row;
use crate::record::Embedded;
use crate::terminal;

pub struct Progress {
    pub whole: Counters,
    recent: Counters,
    started: Instant,
    logged: Instant,
}

impl Progress {
    pub fn start() -> Self {
        let started = Instant::now();
        Self { whole: Counters::default(), recent: Counters::default(), started, logged: started }
    }

    pub fn since_last_line(&self) -> Duration {
        self.logged.elapsed()
    }

    pub fn count(&mut self, rows: &[(Row, Option<Embedded>)], delay: Duration) {
        let results = || rows.iter().filter_map(|(_, result)| result.as_ref());
        let [embedded, suppressed] =
            [|result: &&Embedded| result.row().is_some(), |result: &&Embedded| result.is_suppressed()]
                .map(|test| results().filter(test).count());
        for counters in [&mut self.whole, &mut self.recent] {
            counters.count(1, [embedded, suppressed, results().count() - embedded - suppressed], delay);
        }
    }

    /// Counts are since the start. Rates and delays are since the last line, except in the final one.
    pub fn log(&mut self, event: &str, more: serde_json::Value) {
        (self.whole.elapsed, self.recent.elapsed) = (self.started.elapsed(), self.logged.elapsed());
        let (whole, recent) = (self.whole, std::mem::take(&mut self.recent));
        let paced = if event == "end" { whole } else { recent };
        let rounded = |value: f64| (value * 100.0).round() / 100.0;
        let milliseconds = |delay: Duration| rounded(delay.as_secs_f64() * 1e3);
        let mut fields = json!({
            "event": event, "frames": whole.frames, "boxes": whole.boxes(), "embedded": whole.embedded,
            "suppressed": whole.suppressed, "failed": whole.failed,
            "frames_per_second": rounded(paced.frames_per_second()), "boxes_per_second": rounded(paced.boxes_per_second()),
            "mean_delay_ms": milliseconds(paced.mean_delay()), "longest_delay_ms": milliseconds(paced.longest_delay),
        });
        more.as_object().into_iter().flatten().for_each(|(key, value)| fields[key] = value.clone());
        terminal::log_fields(fields);
        self.logged = Instant::now();
    }
}
