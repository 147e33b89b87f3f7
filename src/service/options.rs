//! How a service gathers calls.

use std::time::Duration;

use crate::error::{Error, Result};

/// The settings of a [`Service`](crate::Service). Start from `default()`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServiceOptions {
    pub(super) max_wait: Duration,
    pub(super) max_queued: usize,
}

impl Default for ServiceOptions {
    fn default() -> Self {
        Self { max_wait: Duration::from_millis(1), max_queued: 1024 }
    }
}

impl ServiceOptions {
    /// The longest that a free engine holds a call back, for others to fill its batch; 1 ms by default.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// The queue takes no more calls while this many boxes wait in it; 1,024 by default. One call may have more.
    pub fn max_queued(self, max_queued: usize) -> Self {
        Self { max_queued, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.max_queued == 0 {
            return Err(Error::InvalidInput("the queue must hold at least one box".into()));
        }
        Ok(())
    }
}
