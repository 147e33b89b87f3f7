//! The bounded queue between callers and the worker, and the rule for when a batch starts.

use std::collections::VecDeque;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Condvar, Mutex, PoisonError};

use super::call::Call;
use super::{ServiceOptions, lock, stopped};
use crate::engine::Engine;
use crate::error::{Error, Result};

/// Counts since a [`Service`](crate::Service) started. Boxes that have no pixels are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceStatistics {
    /// How many times the worker has taken calls to run together.
    pub batches: u64,
    /// The boxes in those calls.
    pub boxes: u64,
    /// The boxes that wait now.
    pub queued: usize,
}

pub(super) enum Task {
    Embed(Vec<Call>),
    /// With whom to tell once it is in use.
    Replace(Box<Engine>, SyncSender<()>),
}

pub(super) struct Queue {
    state: Mutex<State>,
    has_work: Condvar,
    has_room: Condvar,
    options: ServiceOptions,
    max_batch: usize,
}

#[derive(Default)]
struct State {
    calls: VecDeque<Call>,
    replacement: Option<Task>,
    is_closed: bool,
    statistics: ServiceStatistics,
}

impl Queue {
    pub fn new(options: ServiceOptions, max_batch: usize) -> Self {
        Self { state: Mutex::default(), has_work: Condvar::new(), has_room: Condvar::new(), options, max_batch }
    }

    pub fn statistics(&self) -> ServiceStatistics {
        lock(&self.state).statistics
    }

    pub fn push(&self, call: Call, waits_for_room: bool) -> Result<()> {
        let is_full = |state: &State| state.statistics.queued >= self.options.max_queued && !state.is_closed;
        let state = self.has_room.wait_while(lock(&self.state), |state| waits_for_room && is_full(state));
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        if is_full(&state) || state.is_closed {
            return Err(if state.is_closed { stopped() } else { Error::QueueFull });
        }
        state.statistics.queued += call.crop_count();
        state.calls.push_back(call);
        self.has_work.notify_one();
        Ok(())
    }

    /// Goes ahead of every queued call, and returns once the old engine has finished its last batch.
    pub fn replace_engine(&self, engine: Engine) -> Result<()> {
        let (done, replaced) = sync_channel(1);
        let mut state = lock(&self.state);
        if state.is_closed {
            return Err(stopped());
        }
        state.replacement = Some(Task::Replace(Box::new(engine), done));
        drop(state);
        self.has_work.notify_one();
        replaced.recv().map_err(|_| stopped())
    }

    /// Waits for the worker's next task. There is none once the queue is closed and empty.
    pub fn next(&self) -> Option<Task> {
        // The wait starts when the engine is free, not when the first call came. Otherwise callers that have fallen
        // into two groups would take turns for ever, each with half a batch.
        let gathers =
            |state: &State, wanted| state.statistics.queued < wanted && state.replacement.is_none() && !state.is_closed;
        let state = self.has_work.wait_while(lock(&self.state), |state| gathers(state, 1));
        let (state, full) =
            (state.unwrap_or_else(PoisonError::into_inner), self.max_batch.min(self.options.max_queued));
        let state = self.has_work.wait_timeout_while(state, self.options.max_wait, |state| gathers(state, full));
        let (mut state, _) = state.unwrap_or_else(PoisonError::into_inner);
        if let Some(replacement) = state.replacement.take() {
            return Some(replacement);
        }

        let first = state.calls.pop_front()?;
        let (mut boxes, mut calls) = (first.crop_count(), vec![first]);
        while let Some(more) = state.calls.front().map(Call::crop_count).filter(|more| boxes + more <= self.max_batch) {
            boxes += more;
            calls.extend(state.calls.pop_front());
        }
        state.statistics.batches += 1;
        state.statistics.boxes += boxes as u64;
        state.statistics.queued -= boxes;
        self.has_room.notify_all();
        Some(Task::Embed(calls))
    }

    /// Takes no more calls.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.has_work.notify_one();
        self.has_room.notify_all();
    }
}
