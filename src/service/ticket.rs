//! The claim on a queued call's result.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::stopped;
use crate::engine::Embeddings;
use crate::error::Result;

/// Collects the result of [`Service::submit`](crate::Service::submit), on any thread, even after the service has gone.
///
/// Dropping it discards the result. If a frame is on the GPU, that first waits until the frame has been read.
#[must_use]
pub struct Ticket {
    receiver: Receiver<Result<Embeddings>>,
    result: Option<Result<Embeddings>>,
    reads_gpu_frames: bool,
}

impl Ticket {
    pub(super) fn new(receiver: Receiver<Result<Embeddings>>, reads_gpu_frames: bool) -> Self {
        Self { receiver, result: None, reads_gpu_frames }
    }

    /// Whether [`wait`](Self::wait) would return at once, after waiting up to `timeout` for that. Zero only looks.
    pub fn is_ready_within(&mut self, timeout: Duration) -> bool {
        if self.result.is_none() {
            self.result = match self.receiver.recv_timeout(timeout) {
                Ok(result) => Some(result),
                Err(RecvTimeoutError::Disconnected) => Some(Err(stopped())),
                Err(RecvTimeoutError::Timeout) => None,
            };
        }
        self.result.is_some()
    }

    /// Blocks until the call has run.
    pub fn wait(mut self) -> Result<Embeddings> {
        self.result.take().or_else(|| self.receiver.recv().ok()).unwrap_or_else(|| Err(stopped()))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.reads_gpu_frames {
            let _ = self.receiver.recv();
        }
    }
}

impl std::fmt::Debug for Ticket {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Ticket")
    }
}
