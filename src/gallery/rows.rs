//! A gallery's rows in host memory: those of its file, still mapped, and then those added since.

use crate::container::Tensor;

pub(super) struct Rows {
    pub dimension: usize,
    stored: Option<Tensor>,
    added: Vec<f32>,
    sources: Vec<String>,
    /// A row that is removed or hidden keeps its place until half have gone.
    is_visible: Vec<bool>,
    visible: usize,
}

impl Rows {
    /// `stored` is aligned fp32, with a row for each source.
    pub fn new(dimension: usize, stored: Option<Tensor>, sources: Vec<String>) -> Self {
        let visible = sources.len();
        Self { dimension, stored, added: Vec::new(), sources, is_visible: vec![true; visible], visible }
    }

    pub fn visible_count(&self) -> usize {
        self.visible
    }

    pub fn is_visible(&self) -> &[bool] {
        &self.is_visible
    }

    pub fn parts(&self) -> [&[f32]; 2] {
        [self.stored.as_ref().map_or(&[], |stored| bytemuck::cast_slice(stored.bytes())), &self.added]
    }

    pub fn source(&self, row: usize) -> &str {
        &self.sources[row]
    }

    pub fn embedding(&self, row: usize) -> &[f32] {
        let ([stored, added], start) = (self.parts(), row * self.dimension);
        &start.checked_sub(stored.len()).map_or_else(|| &stored[start..], |start| &added[start..])[..self.dimension]
    }

    pub fn visible(&self) -> impl Iterator<Item = (&str, &[f32])> {
        (0..self.sources.len()).filter(|&row| self.is_visible[row]).map(|row| (self.source(row), self.embedding(row)))
    }

    pub fn push(&mut self, source: &str, embedding: &[f32]) {
        self.added.extend_from_slice(embedding);
        self.sources.push(source.into());
        self.is_visible.push(true);
        self.visible += 1;
    }

    /// `rows` are visible, and none is there twice.
    pub fn drop_rows(&mut self, rows: &[usize]) {
        rows.iter().for_each(|&row| self.is_visible[row] = false);
        self.visible -= rows.len();
    }

    /// Gives back the room of dropped rows once they outnumber the rest, and says whether rows moved.
    pub fn compact(&mut self) -> bool {
        let is_due = 2 * self.visible < self.sources.len();
        if is_due {
            let mut kept = Self::new(self.dimension, None, Vec::new());
            self.visible().for_each(|(source, embedding)| kept.push(source, embedding));
            *self = kept;
        }
        is_due
    }
}
