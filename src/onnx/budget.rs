//! Keeps the work and memory of lowering in proportion to the files, however often nodes copy what is in them.

use std::collections::HashSet;
use std::path::PathBuf;

use super::call::Lowered;

const FREE_VALUES: usize = 1 << 26;
const VALUES_PER_BYTE: usize = 4;

pub(super) struct Budget {
    /// How many values may be read or made.
    allowed: usize,
    spent: usize,
    files: HashSet<PathBuf>,
}

impl Budget {
    pub fn new() -> Self {
        Self { allowed: FREE_VALUES, spent: 0, files: HashSet::new() }
    }

    /// A file counts once.
    pub fn add_file(&mut self, path: PathBuf, bytes: usize) {
        if self.files.insert(path) {
            self.allowed += VALUES_PER_BYTE * bytes;
        }
    }

    pub fn spend(&mut self, values: usize) -> Lowered<()> {
        self.spent = self.spent.saturating_add(values);
        if self.is_overdrawn() {
            return Err(format!(
                "goes past the limit of {FREE_VALUES} values, and {VALUES_PER_BYTE} for each stored byte"
            ));
        }
        Ok(())
    }

    pub fn is_overdrawn(&self) -> bool {
        self.spent > self.allowed
    }
}
