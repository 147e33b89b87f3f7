//! Puts results, which come frame by frame, back in the order of their file, which is often track by track.

use std::collections::HashMap;

use anyhow::Result;

use super::Spool;
use crate::record::Embedded;

struct Waiting {
    source: String,
    /// Its embedding has moved to the spool.
    embedded: Embedded,
    start: u64,
}

pub struct Reorder {
    next: usize,
    dimension: usize,
    waiting: HashMap<usize, Waiting>,
    /// A file in the order of its frames needs none.
    spool: Option<Spool>,
}

impl Reorder {
    pub fn new(dimension: usize) -> Self {
        Self { next: 0, dimension, waiting: HashMap::new(), spool: None }
    }

    /// Takes the result for row `index`, and gives `receive` every row whose turn has come.
    pub fn push(
        &mut self,
        index: usize,
        source: &str,
        embedded: Embedded,
        receive: &mut impl FnMut(usize, &str, &Embedded) -> Result<()>,
    ) -> Result<()> {
        if index != self.next {
            let spool = self.spool()?;
            let (start, embedded) = (spool.end(), spool.keep(&embedded)?);
            self.waiting.insert(index, Waiting { source: source.into(), embedded, start });
            return Ok(());
        }
        receive(index, source, &embedded)?;
        self.next += 1;
        while let Some(Waiting { source, embedded, start }) = self.waiting.remove(&self.next) {
            receive(self.next, &source, &self.spool()?.recall(start, &embedded)?)?;
            self.next += 1;
        }
        Ok(())
    }

    fn spool(&mut self) -> Result<&mut Spool> {
        let spool = self.spool.take().map_or_else(|| Spool::new(self.dimension), Ok)?;
        Ok(self.spool.insert(spool))
    }
}
