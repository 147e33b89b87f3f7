//! Keeps embeddings in a nameless file until their turn comes, or a decision that needs all of them has been made.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};

use crate::record::Embedded;

pub struct Spool {
    file: BufWriter<File>,
    dimension: usize,
    len: u64,
}

fn in_temporary_folder() -> String {
    format!("keeping embeddings in {}, the temporary folder (TMPDIR)", std::env::temp_dir().display())
}

fn with_embedding(result: &Embedded, embedding: Vec<f32>) -> Embedded {
    match result {
        &Embedded::Row { matched_policy, .. } => Embedded::Row { embedding, matched_policy },
        Embedded::Suppressed => Embedded::Suppressed,
        Embedded::Failed(cause) => Embedded::Failed(cause.clone()),
    }
}

impl Spool {
    pub fn new(dimension: usize) -> Result<Self> {
        Ok(Self { file: BufWriter::new(tempfile::tempfile().with_context(in_temporary_folder)?), dimension, len: 0 })
    }

    /// Keeps a result's embedding, and returns the result without it.
    pub fn keep(&mut self, result: &Embedded) -> Result<Embedded> {
        let bytes = bytemuck::cast_slice(result.row().unwrap_or_default());
        self.file.write_all(bytes).with_context(in_temporary_folder)?;
        self.len += bytes.len() as u64;
        Ok(with_embedding(result, Vec::new()))
    }

    /// Where the next embedding will be kept.
    pub fn end(&self) -> u64 {
        self.len
    }

    /// Makes whole again the result that was kept at `start`.
    pub fn recall(&mut self, start: u64, result: &Embedded) -> Result<Embedded> {
        self.file.seek(SeekFrom::Start(start)).with_context(in_temporary_folder)?;
        let whole = refill(&mut self.file.get_ref(), self.dimension, result)?;
        self.file.seek(SeekFrom::Start(self.len)).with_context(in_temporary_folder)?;
        Ok(whole)
    }

    /// A function that makes all the results whole again, if it is given them in the same order.
    pub fn replay(&mut self) -> Result<impl FnMut(&Embedded) -> Result<Embedded>> {
        self.file.rewind().with_context(in_temporary_folder)?;
        let (mut file, dimension) = (BufReader::new(self.file.get_ref()), self.dimension);
        Ok(move |result: &Embedded| refill(&mut file, dimension, result))
    }
}

fn refill(file: &mut impl Read, dimension: usize, result: &Embedded) -> Result<Embedded> {
    let mut embedding = vec![0.0; if result.row().is_some() { dimension } else { 0 }];
    file.read_exact(bytemuck::cast_slice_mut(&mut embedding)).with_context(in_temporary_folder)?;
    Ok(with_embedding(result, embedding))
}
