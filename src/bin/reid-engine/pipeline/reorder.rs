//! Puts results, which come frame by frame, back in the order of their file, which is often track by track.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};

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
    spool: Option<File>,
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
        mut embedded: Embedded,
        receive: &mut impl FnMut(usize, &str, &Embedded) -> Result<()>,
    ) -> Result<()> {
        if index != self.next {
            let start = self.with_spool(|spool| spool.seek(SeekFrom::End(0)))?;
            if let Embedded::Row { embedding, .. } = &mut embedded {
                self.with_spool(|spool| spool.write_all(bytemuck::cast_slice(&std::mem::take(embedding))))?;
            }
            self.waiting.insert(index, Waiting { source: source.into(), embedded, start });
            return Ok(());
        }
        receive(index, source, &embedded)?;
        self.next += 1;
        while let Some(Waiting { source, mut embedded, start }) = self.waiting.remove(&self.next) {
            if let Embedded::Row { embedding, .. } = &mut embedded {
                embedding.resize(self.dimension, 0.0);
                self.with_spool(|spool| spool.seek(SeekFrom::Start(start)))?;
                self.with_spool(|spool| spool.read_exact(bytemuck::cast_slice_mut(embedding)))?;
            }
            receive(self.next, &source, &embedded)?;
            self.next += 1;
        }
        Ok(())
    }

    fn with_spool<T>(&mut self, work: impl FnOnce(&mut File) -> io::Result<T>) -> Result<T> {
        let spool = self.spool.take().map_or_else(tempfile::tempfile, Ok);
        spool.and_then(|spool| work(self.spool.insert(spool))).with_context(|| {
            format!(
                "keeping rows until their turn in {}, the temporary folder (TMPDIR)",
                std::env::temp_dir().display()
            )
        })
    }
}
