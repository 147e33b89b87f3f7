//! The policy file: checked as a whole when it is read, and changed by one writer at a time.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::prototype::{Features, Prototype};
use super::{MAX_PROTOTYPES, Policy};
use crate::atomic_file::{AtomicFile, lock_beside};
use crate::container::{self, Container, Format, Tensor};
use crate::error::{Error, FormatError, Result};
use crate::model::{MAX_CHANNELS, Model};
use crate::similarity::is_unit;

const FORMAT: Format = Format { name: "reid-engine-policy", newest: 2 };
/// Version 1 lacks the last.
const TENSORS: [&str; 4] = ["prototypes", "stored_prototypes", "samples", "stored_samples"];

/// What version 2 adds is left out where it says nothing, so that a version 1 header stays as it was.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Header {
    frozen_fingerprint: String,
    model_fingerprint: String,
    dimension: usize,
    revision: u64,
    threshold: Option<f32>,
    threshold_chosen: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    every_picture: bool,
    prototypes: Vec<Entry>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    trained: bool,
    samples: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    stored_samples: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    domain: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    threshold: Option<f32>,
}

fn tensor_count(version: u32) -> usize {
    TENSORS.len() - usize::from(version == 1)
}

/// One flipped bit in a prototype or the threshold would let someone be matched again, with nothing else to show it.
fn checksum(header: &str, tensors: &[Tensor]) -> String {
    let mut hash = Xxh3::new();
    hash.update(header.as_bytes());
    tensors.iter().for_each(|tensor| hash.update(tensor.bytes()));
    format!("{:032x}", hash.digest128())
}

impl Policy {
    /// Reads a policy. One that is missing or damaged is an error, never an empty policy.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let policy = Container::open(container::map_file(path)?, &FORMAT).and_then(|container| Self::read(&container));
        policy.map_err(|fault| Error::Format { path: path.into(), fault })
    }

    /// Applies `change` to the policy at `path`, whole or not at all, while other writers wait.
    ///
    /// A missing file starts as a new policy for `new_for`, if that is given. The change is refused if it would lower
    /// anyone's [recall](super::Person::recall) to less than `least_recall`.
    pub fn edit<T>(
        path: impl AsRef<Path>,
        new_for: Option<&Model>,
        least_recall: f64,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Self, T)> {
        Self::edit_or_start(path.as_ref(), new_for.map(Self::new), least_recall, change)
    }

    /// As [`edit`](Self::edit), where a missing file starts as `new`.
    pub fn edit_or_start<T>(
        path: &Path,
        new: Option<Self>,
        least_recall: f64,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Self, T)> {
        if new.is_none() {
            // A mistyped name should not leave a lock behind.
            path.metadata().map_err(Error::io(path))?;
        }
        let _lock = lock_beside(path)?;
        let mut policy = match new {
            Some(new) if path.symlink_metadata().is_err() => new,
            _ => Self::load(path)?,
        };
        let before = policy.people();
        let outcome = change(&mut policy)?;
        policy.check_recall(&before, |_| least_recall)?;
        policy.revision = policy.revision.saturating_add(1);

        let bytes = policy.to_bytes().map_err(Error::io(path))?;
        // A file that cannot be opened again must not replace one that can.
        container::check_header_size(&bytes).map_err(|fault| Error::Format { path: path.into(), fault })?;
        let mut file = AtomicFile::create_private(path)?;
        file.write_all(&bytes).map_err(Error::io(path))?;
        file.commit()?;
        policy.delete_pictures_of_those_gone(path, before.iter().map(|person| person.name.as_str()))?;
        Ok((policy, outcome))
    }

    /// Differs between any two policies that differ in anything. It is the checksum in the policy's file.
    pub fn fingerprint(&self) -> String {
        let (header, tensors) = self.contents();
        checksum(&header, &tensors)
    }

    fn version(&self) -> u32 {
        if self.has_one_mean && self.prototypes.iter().all(|one| one.own_threshold.is_none()) { 1 } else { 2 }
    }

    fn contents(&self) -> (String, Vec<Tensor>) {
        let entry = |one: &Prototype| Entry {
            name: one.name.clone(),
            trained: one.trained,
            samples: one.frozen.samples.len(),
            stored_samples: one.stored.samples.len(),
            domain: one.domain.clone(),
            threshold: one.own_threshold,
        };
        let header = serde_json::to_string(&Header {
            frozen_fingerprint: self.frozen_fingerprint.clone(),
            model_fingerprint: self.model_fingerprint.clone(),
            dimension: self.dimension,
            revision: self.revision,
            threshold: self.threshold,
            threshold_chosen: self.is_threshold_chosen,
            every_picture: !self.has_one_mean,
            prototypes: self.prototypes.iter().map(entry).collect(),
        });
        let header = header.expect("strings and numbers always make JSON");
        let rows: [Vec<&[f32]>; 4] = [
            self.prototypes.iter().map(|one| one.frozen.mean.as_slice()).collect(),
            self.prototypes.iter().map(|one| one.stored.mean.as_slice()).collect(),
            self.prototypes.iter().flat_map(|one| &one.frozen.samples).map(Vec::as_slice).collect(),
            self.prototypes.iter().flat_map(|one| &one.stored.samples).map(Vec::as_slice).collect(),
        ];
        let tensors = rows.into_iter().map(|rows| Tensor::from_values(&[rows.len(), self.dimension], &rows.concat()));
        (header, tensors.take(tensor_count(self.version())).collect())
    }

    fn to_bytes(&self) -> std::io::Result<Vec<u8>> {
        let (header, tensors) = self.contents();
        let mut metadata = FORMAT.metadata(self.version());
        metadata.extend([("checksum".into(), checksum(&header, &tensors)), ("policy".into(), header)]);
        safetensors::serialize(TENSORS.into_iter().zip(tensors), Some(metadata)).map_err(std::io::Error::other)
    }

    fn read(container: &Container) -> Result<Self, FormatError> {
        let damaged =
            |key, cause: &str| Err(FormatError::Metadata { key, cause: format!("the policy is damaged: {cause}") });
        let tensors = TENSORS[..tensor_count(container.version)]
            .iter()
            .map(|name| container.tensor(name))
            .collect::<Result<Vec<_>, _>>()?;
        if container.text("checksum")? != checksum(container.text("policy")?, &tensors) {
            return damaged("checksum", "it does not match the contents");
        }
        let header: Header = container.json("policy")?;
        let (count, dimension) = (header.prototypes.len(), header.dimension);
        FormatError::unless_within("prototypes", count as u64, MAX_PROTOTYPES as u64)?;
        FormatError::unless_within("values in a row", dimension as u64, MAX_CHANNELS as u64)?;
        let total = |count: fn(&Entry) -> usize| header.prototypes.iter().map(count).fold(0, usize::saturating_add);
        let rows = [count, count, total(|entry| entry.samples), total(|entry| entry.stored_samples)];
        for ((name, tensor), rows) in TENSORS.iter().zip(&tensors).zip(rows) {
            tensor.expect(name, safetensors::Dtype::F32, &[Some(rows), Some(dimension)])?;
        }
        let values: Vec<_> = tensors.iter().map(Tensor::values).collect();
        let is_sound = dimension > 0
            && values.iter().flat_map(|values| values.chunks(dimension)).all(|row| is_unit(row, dimension));
        let mut thresholds = header.prototypes.iter().filter_map(|entry| entry.threshold).chain(header.threshold);
        if !is_sound || thresholds.any(|threshold| !(-1.0..1.0).contains(&threshold)) {
            return damaged("policy", "a prototype or the threshold is out of range");
        }

        let [frozen, stored, mut samples, mut stored_samples] = [0, 1, 2, 3]
            .map(|tensor| values.get(tensor).into_iter().flat_map(|all| all.chunks(dimension)).map(<[f32]>::to_vec));
        let prototypes =
            header.prototypes.into_iter().zip(frozen.zip(stored)).map(|(entry, (frozen, stored))| Prototype {
                frozen: Features { mean: frozen, samples: samples.by_ref().take(entry.samples).collect() },
                stored: Features {
                    mean: stored,
                    samples: stored_samples.by_ref().take(entry.stored_samples).collect(),
                },
                name: entry.name,
                trained: entry.trained,
                domain: entry.domain,
                own_threshold: entry.threshold,
            });
        Ok(Self {
            prototypes: prototypes.collect(),
            frozen_fingerprint: header.frozen_fingerprint,
            model_fingerprint: header.model_fingerprint,
            dimension,
            revision: header.revision,
            threshold: header.threshold,
            is_threshold_chosen: header.threshold_chosen,
            has_one_mean: !header.every_picture,
            stored_directions: Default::default(),
        })
    }
}
