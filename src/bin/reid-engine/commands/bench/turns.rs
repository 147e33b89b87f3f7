//! The engine's side of `reid-train bench`, which times it and its peers by turns.
//!
//! It prints the batch's embeddings as one line of JSON. Then, for each number on a line of stdin, it runs the network
//! that many times, waiting for each as the peers do, and prints the seconds that they took.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

use std::time::Instant;

use anyhow::Result;
use reid_engine::{Crop, Engine};
use serde_json::json;

use crate::terminal::print_json;

pub fn take(engine: &mut Engine, crops: &[Crop]) -> Result<()> {
    let embeddings = engine.embed(crops)?;
    let rows = embeddings.iter().collect::<Result<Vec<_>, _>>()?;
    print_json(&json!({"device": engine.device_description(), "embeddings": rows}))?;
    for line in std::io::stdin().lines() {
        let (calls, start) = (line?.trim().parse::<usize>()?, Instant::now());
        (0..calls).try_for_each(|_| engine.time_network(crops.len()).map(drop))?;
        print_json(&start.elapsed().as_secs_f64().into())?;
    }
    Ok(())
}
