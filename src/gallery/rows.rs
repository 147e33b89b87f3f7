//! A gallery's rows in host memory: those of its file, still mapped, and then those added since.

use std::time::SystemTime;

use super::details::Record;
use crate::container::Tensor;

/// Rows that were first stored together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    /// The row after its last.
    pub end: usize,
    /// There is none if that is still to come.
    pub embedded_before: Option<SystemTime>,
}

/// A file's tensors, checked.
pub(super) struct Stored {
    /// Aligned fp32.
    pub embeddings: Tensor,
    pub text: Tensor,
    pub ends: Tensor,
    pub records: Option<Tensor>,
}

impl Stored {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn source(&self, row: usize) -> Option<&str> {
        let end_of = |row: usize| i64::from_le_bytes(self.ends.bytes().as_chunks().0[row]) as usize;
        str::from_utf8(self.text.bytes().get(row.checked_sub(1).map_or(0, end_of)..end_of(row))?).ok()
    }

    pub fn record(&self, row: usize) -> Record {
        let size = size_of::<Record>();
        let read = |records: &Tensor| bytemuck::pod_read_unaligned(&records.bytes()[row * size..][..size]);
        self.records.as_ref().map_or(Record::BLANK, read)
    }
}

pub(super) struct Rows {
    pub dimension: usize,
    stored: Option<Stored>,
    pub runs: Vec<Run>,
    added: Vec<f32>,
    added_labels: Vec<(String, Record)>,
    /// A row that is removed or hidden keeps its place until half have gone.
    is_visible: Vec<bool>,
    visible: usize,
}

impl Rows {
    pub fn new(dimension: usize, stored: Option<Stored>, runs: Vec<Run>) -> Self {
        let visible = stored.as_ref().map_or(0, Stored::len);
        Self {
            dimension,
            stored,
            runs,
            added: Vec::new(),
            added_labels: Vec::new(),
            is_visible: vec![true; visible],
            visible,
        }
    }

    pub fn visible_count(&self) -> usize {
        self.visible
    }

    pub fn is_visible(&self) -> &[bool] {
        &self.is_visible
    }

    pub fn parts(&self) -> [&[f32]; 2] {
        [self.stored.as_ref().map_or(&[], |stored| bytemuck::cast_slice(stored.embeddings.bytes())), &self.added]
    }

    /// The file that holds a row, or else its source and record.
    fn place_of(&self, row: usize) -> Result<&Stored, &(String, Record)> {
        let stored_rows = self.is_visible.len() - self.added_labels.len();
        self.stored.as_ref().filter(|_| row < stored_rows).ok_or_else(|| &self.added_labels[row - stored_rows])
    }

    pub fn source(&self, row: usize) -> &str {
        self.place_of(row).map_or_else(|(source, _)| source.as_str(), |file| file.source(row).unwrap_or_default())
    }

    pub fn record(&self, row: usize) -> Record {
        self.place_of(row).map_or_else(|&(_, record)| record, |file| file.record(row))
    }

    pub fn embedding(&self, row: usize) -> &[f32] {
        let ([stored, added], start) = (self.parts(), row * self.dimension);
        &start.checked_sub(stored.len()).map_or_else(|| &stored[start..], |start| &added[start..])[..self.dimension]
    }

    pub fn run_of(&self, row: usize) -> usize {
        self.runs.partition_point(|run| run.end <= row)
    }

    pub fn visible(&self) -> impl Iterator<Item = usize> {
        (0..self.is_visible.len()).filter(|&row| self.is_visible[row])
    }

    pub fn push(&mut self, source: &str, embedding: &[f32], record: Record) {
        self.added.extend_from_slice(embedding);
        self.added_labels.push((source.into(), record));
        self.is_visible.push(true);
        self.visible += 1;
        self.runs.pop_if(|run| run.embedded_before.is_none());
        self.runs.push(Run { end: self.is_visible.len(), embedded_before: None });
    }

    /// `rows` are visible, and none is there twice.
    pub fn drop_rows(&mut self, rows: &[usize]) {
        rows.iter().for_each(|&row| self.is_visible[row] = false);
        self.visible -= rows.len();
    }

    /// Gives back the room of dropped rows once they outnumber the rest, and says whether rows moved.
    pub fn compact(&mut self) -> bool {
        let is_due = 2 * self.visible < self.is_visible.len();
        if is_due {
            let mut kept = Self::new(self.dimension, None, Vec::new());
            self.visible().for_each(|row| kept.push(self.source(row), self.embedding(row), self.record(row)));
            let visible: Vec<_> = self.visible().collect();
            kept.runs = self
                .runs
                .iter()
                .map(|&run| Run { end: visible.partition_point(|&row| row < run.end), ..run })
                .collect();
            *self = kept;
        }
        is_due
    }
}
