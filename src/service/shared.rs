//! What threads share, and no policy swap leaves behind.

use std::sync::{Arc, PoisonError, RwLock};

use super::{PolicyInForce, lock};
use crate::error::Result;
use crate::gallery::Gallery;
use crate::identities::Identities;
use crate::policy::Policy;

/// A shared [`Gallery`], from [`Service::share`](crate::Service::share).
pub type SharedGallery = Shared<Gallery>;
/// Shared [`Identities`], from [`Service::open_identities`](crate::Service::open_identities).
pub type SharedIdentities = Shared<Identities>;

/// A value behind a lock. Before each use it hides the people in its service's policy, and fails if it cannot. Clones
/// share it.
#[derive(Debug)]
pub struct Shared<V> {
    state: Arc<RwLock<State<V>>>,
    in_force: PolicyInForce,
    hide: fn(&mut V, &Policy) -> Result<()>,
}

#[derive(Debug)]
struct State<V> {
    value: V,
    applied: Option<Arc<Policy>>,
}

impl<V> Clone for Shared<V> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), in_force: self.in_force.clone(), hide: self.hide }
    }
}

impl<V> Shared<V> {
    pub(super) fn new(value: V, in_force: PolicyInForce, hide: fn(&mut V, &Policy) -> Result<()>) -> Self {
        Self { state: Arc::new(RwLock::new(State { value, applied: None })), in_force, hide }
    }

    /// Searches or saves it, while other threads do too.
    pub fn read<T>(&self, work: impl FnOnce(&V) -> Result<T>) -> Result<T> {
        let state = self.state.read().unwrap_or_else(PoisonError::into_inner);
        if self.unapplied(&state).is_none() {
            return work(&state.value);
        }
        drop(state);
        self.write(|value| work(value))
    }

    /// Changes it, while other threads wait.
    pub fn write<T>(&self, work: impl FnOnce(&mut V) -> Result<T>) -> Result<T> {
        let mut state = self.state.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(policy) = self.unapplied(&state) {
            (self.hide)(&mut state.value, &policy)?;
            state.applied = Some(policy);
        }
        work(&mut state.value)
    }

    fn unapplied(&self, state: &State<V>) -> Option<Arc<Policy>> {
        let is_applied = |policy: &Arc<Policy>| state.applied.as_ref().is_some_and(|old| Arc::ptr_eq(old, policy));
        lock(&self.in_force).clone().filter(|policy| !is_applied(policy))
    }
}
