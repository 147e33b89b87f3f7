//! A gallery that threads share, and that no policy swap leaves behind.

use std::sync::{Arc, PoisonError, RwLock};

use super::{PolicyInForce, lock};
use crate::error::Result;
use crate::gallery::Gallery;
use crate::policy::Policy;

/// A [`Gallery`] behind a lock, from [`Service::share`](crate::Service::share). Before each use it
/// [hides](Gallery::hide) the people in that service's policy, and fails if it cannot. Clones share it.
#[derive(Clone, Debug)]
pub struct SharedGallery {
    state: Arc<RwLock<State>>,
    in_force: PolicyInForce,
}

#[derive(Debug)]
struct State {
    gallery: Gallery,
    applied: Option<Arc<Policy>>,
}

impl SharedGallery {
    pub(super) fn new(gallery: Gallery, in_force: PolicyInForce) -> Self {
        Self { state: Arc::new(RwLock::new(State { gallery, applied: None })), in_force }
    }

    /// Searches or saves it, while other threads do too.
    pub fn read<T>(&self, work: impl FnOnce(&Gallery) -> Result<T>) -> Result<T> {
        let state = self.state.read().unwrap_or_else(PoisonError::into_inner);
        if self.unapplied(&state).is_none() {
            return work(&state.gallery);
        }
        drop(state);
        self.write(|gallery| work(gallery))
    }

    /// Changes it, while other threads wait.
    pub fn write<T>(&self, work: impl FnOnce(&mut Gallery) -> Result<T>) -> Result<T> {
        let mut state = self.state.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(policy) = self.unapplied(&state) {
            state.gallery.hide(&policy)?;
            state.applied = Some(policy);
        }
        work(&mut state.gallery)
    }

    fn unapplied(&self, state: &State) -> Option<Arc<Policy>> {
        let is_applied = |policy: &Arc<Policy>| state.applied.as_ref().is_some_and(|old| Arc::ptr_eq(old, policy));
        lock(&self.in_force).clone().filter(|policy| !is_applied(policy))
    }
}
