//! The thread that owns a service's engine. It never logs, so a logger may take locks that callers hold.

use super::call::Call;
use super::queue::{Queue, Task};
use crate::engine::{Embeddings, Engine};
use crate::error::Result;

/// Fails whatever is still queued if the worker panics, so that no caller waits for ever.
struct Drain<'a>(&'a Queue);

impl Drop for Drain<'_> {
    fn drop(&mut self) {
        self.0.close();
        while self.0.next().is_some() {}
    }
}

pub(super) fn run(mut engine: Engine, queue: &Queue) {
    let _drain = Drain(queue);
    while let Some(task) = queue.next() {
        match task {
            Task::Embed(calls) => answer(&mut engine, calls),
            Task::Replace(replacement, done) => {
                engine = *replacement;
                let _ = done.send(());
            }
        }
    }
}

fn answer(engine: &mut Engine, mut calls: Vec<Call>) {
    match embed(engine, &calls) {
        Ok(embeddings) => {
            let mut end = 0;
            for call in calls {
                let rows = end..end + call.box_count();
                end = rows.end;
                call.finish(Ok(embeddings.rows(rows)));
            }
        }
        Err(cause) if calls.len() == 1 => calls.remove(0).finish(Err(cause)),
        // One camera's bad frame must not fail the others'.
        Err(_) => calls.into_iter().for_each(|call| answer(engine, vec![call])),
    }
}

fn embed(engine: &mut Engine, calls: &[Call]) -> Result<Embeddings> {
    let mut slots = Vec::new();
    for frame in calls.iter().flat_map(|call| &call.frames) {
        slots.extend(frame.slots()?);
    }
    engine.embed_slots(&slots)
}
