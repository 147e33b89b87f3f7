//! What passes from the pipeline to an output: where an input came from, and what became of it.

use anyhow::Result;
use reid_engine::source::Place;
use reid_engine::{Details, Embeddings, Rejection};

use crate::time::format_time;

/// What became of an input.
pub enum Embedded {
    Row { embedding: Vec<f32>, matched_policy: bool },
    Suppressed,
    Failed(String),
}

impl Embedded {
    pub fn all(embeddings: &Embeddings) -> impl Iterator<Item = Self> {
        embeddings.iter().enumerate().map(|(index, row)| match row {
            Ok(row) => Self::Row { embedding: row.to_vec(), matched_policy: embeddings.matched_policy(index) },
            Err(Rejection::Suppressed) => Self::Suppressed,
            Err(rejection) => Self::Failed(rejection.to_string()),
        })
    }

    pub fn row(&self) -> Option<&[f32]> {
        if let Self::Row { embedding, .. } = self { Some(embedding) } else { None }
    }

    pub fn error(&self) -> Option<&str> {
        if let Self::Failed(cause) = self { Some(cause) } else { None }
    }

    pub fn is_suppressed(&self) -> bool {
        matches!(self, Self::Suppressed)
    }
}

/// How many inputs there were, and how many of them failed.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub inputs: usize,
    pub failed: usize,
}

impl Tally {
    pub fn count(&mut self, embedded: &Embedded) {
        self.inputs += 1;
        self.failed += usize::from(embedded.error().is_some());
    }
}

/// The file that a record came from, and the box in it if there was one.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Origin<'a> {
    pub source: &'a str,
    #[serde(flatten)]
    pub place: Option<Place>,
    #[serde(flatten, serialize_with = "camera_and_time")]
    pub details: Details<'a>,
}

fn camera_and_time<S: serde::Serializer>(details: &Details, serializer: S) -> Result<S::Ok, S::Error> {
    let fields = [("camera", details.camera.map(String::from)), ("time", details.time.map(format_time))];
    serializer.collect_map(fields.into_iter().filter(|(_, value)| value.is_some()))
}

impl<'a> Origin<'a> {
    pub fn new(source: &'a str, place: Option<Place>) -> Self {
        Self { source, place, details: Details::default() }
    }

    pub fn whole(source: &'a str) -> Self {
        Self::new(source, None)
    }

    pub fn label(self) -> String {
        self.place.map_or_else(|| self.source.into(), |place| place.label(self.source))
    }
}

/// Receives every input's record, in order.
pub type Sink<'a> = dyn FnMut(Origin, &Embedded) -> Result<()> + 'a;
