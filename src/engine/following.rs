//! Keeps an engine's policy the same as the policy's file.

use std::sync::Arc;

use super::Engine;
use crate::error::{Error, Result};
use crate::file_stamp::FileStamp;
use crate::policy::Policy;

impl Engine {
    /// The policy in force.
    pub fn policy(&self) -> Option<Arc<Policy>> {
        self.options.policy()
    }

    /// Reads the policy again if the engine [follows](crate::EngineOptions::follow) a file that has changed. Every call that
    /// embeds does this first. A file that is missing or damaged is an error, so that nobody is embedded meanwhile.
    pub fn refresh_policy(&mut self) -> Result<()> {
        let Some(path) = self.options.policy_file.clone() else { return Ok(()) };
        let stamp = FileStamp::of(&path);
        if stamp.is_some() && stamp == self.policy_stamp {
            return Ok(());
        }
        let policy = Policy::load(&path)?;
        if self.policy().is_none_or(|old| old.fingerprint() != policy.fingerprint()) {
            let options = self.options.clone().device(self.device()).forget(policy).follow(&path);
            let named = |cause| Error::Policy(format!("{}: {cause}", path.display()));
            *self = Self::new(self.model(), &options).map_err(named)?;
        }
        self.policy_stamp = stamp;
        Ok(())
    }
}
