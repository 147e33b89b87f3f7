//! The measurements of one batch size, as `bench --json` prints them.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

use std::time::{Duration, Instant};

use anyhow::Result;
use reid_engine::internal::{Peak, StepInfo};
use reid_engine::{Crop, Engine, Tuning};
use serde_json::{Value, json};

const LEAST_ROUNDS: usize = 3;

pub fn milliseconds(time: Duration) -> f64 {
    1e3 * time.as_secs_f64()
}

/// Repeats `round` for about `span`. Returns the sorted times of each thing that a round measures.
fn repeat(span: Duration, mut round: impl FnMut() -> Result<Vec<Duration>>) -> Result<Vec<Vec<Duration>>> {
    let (start, mut rounds) = (Instant::now(), Vec::new());
    while rounds.len() < LEAST_ROUNDS || start.elapsed() < span {
        rounds.push(round()?);
    }
    let sorted_times = |index: usize| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        times.sort_unstable();
        times
    };
    Ok((0..rounds[0].len()).map(sorted_times).collect())
}

/// By nearest rank.
fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

pub fn speed(engine: &mut Engine, crops: &[Crop], span: Duration) -> Result<Value> {
    engine.embed(crops)?;
    let times = repeat(span, || {
        let start = Instant::now();
        engine.embed(crops)?;
        Ok(vec![start.elapsed(), engine.time_network(crops.len())?])
    })?;
    let summary = |times: &[Duration]| {
        json!({
            "images_per_second": (crops.len() * times.len()) as f64 / times.iter().sum::<Duration>().as_secs_f64(),
            "p50_ms": milliseconds(percentile(times, 50)),
            "p99_ms": milliseconds(percentile(times, 99)),
        })
    };
    Ok(json!({
        "batch": crops.len(),
        "calls": times[0].len(),
        "end_to_end": summary(&times[0]),
        "network": summary(&times[1]),
        "peak_host_bytes": peak_resident_bytes(),
        "device_bytes": engine.device_memory(),
    }))
}

/// Only Linux says.
fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse().ok()?;
    Some(1024 * kibibytes)
}

/// Steps run in order, so each finds its real input and a cache as the one before left it.
pub fn profile(engine: &mut Engine, batch: usize, peak: Peak, span: Duration) -> Result<Value> {
    let count = engine.steps().len();
    let times = repeat(span, || (0..count).map(|step| Ok(engine.time_step(step, batch)?)).collect())?;
    let of_step = |(step, times): (&StepInfo, Vec<Duration>)| {
        let time = percentile(&times, 50);
        let [flops, bytes] = [batch as u64 * step.flops, batch as u64 * step.bytes + step.weight_bytes]
            .map(|amount| amount as f64 / time.as_secs_f64());
        json!({
            "node": step.node,
            "operator": step.operator,
            "ms": milliseconds(time),
            "flops_per_second": flops,
            "bytes_per_second": bytes,
            "share_of_peak_flops": flops / peak.flops_per_second,
            "share_of_peak_bytes": bytes / peak.bytes_per_second,
        })
    };
    Ok(engine.steps().iter().zip(times).map(of_step).collect())
}

pub fn tuning(tuning: &Tuning) -> Value {
    let batches = tuning.batches.iter().map(|tuned| {
        json!({"batch": tuned.batch, "by_rule_ms": milliseconds(tuned.by_rule), "tuned_ms": milliseconds(tuned.tuned)})
    });
    json!({"cache": tuning.cache.to_string_lossy(), "batches": batches.collect::<Value>()})
}
