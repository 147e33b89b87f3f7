//! Puts results, which come frame by frame, back in the order of their file, which is often track by track.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};

use crate::pipeline::Embedded;

const TASK: &str = "keeping rows in a temporary file until their turn";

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
    spool: File,
}

impl Reorder {
    pub fn new(dimension: usize) -> Result<Self> {
        Ok(Self { next: 0, dimension, waiting: HashMap::new(), spool: tempfile::tempfile().context(TASK)? })
    }

    /// Takes the result for row `index`, and gives `receive` every row whose turn has come.
    pub fn push(
        &mut self,
        index: usize,
        source: &str,
        mut embedded: Embedded,
        receive: &mut impl FnMut(usize, &str, &Embedded) -> Result<()>,
    ) -> Result<()> {
        if index != self.next {
            let start = self.spool.seek(SeekFrom::End(0)).context(TASK)?;
            if let Embedded::Row { embedding, .. } = &mut embedded {
                self.spool.write_all(bytemuck::cast_slice(&std::mem::take(embedding))).context(TASK)?;
            }
            self.waiting.insert(index, Waiting { source: source.into(), embedded, start });
            return Ok(());
        }
        receive(index, source, &embedded)?;
        self.next += 1;
        while let Some(Waiting { source, mut embedded, start }) = self.waiting.remove(&self.next) {
            if let Embedded::Row { embedding, .. } = &mut embedded {
                embedding.resize(self.dimension, 0.0);
                self.spool.seek(SeekFrom::Start(start)).context(TASK)?;
                self.spool.read_exact(bytemuck::cast_slice_mut(embedding)).context(TASK)?;
            }
            receive(self.next, &source, &embedded)?;
            self.next += 1;
        }
        Ok(())
    }
}
