//! A model's centred cameras: the mean embedding that is subtracted from each one's embeddings.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::parameters::bad_values;
use super::{Domain, FORMAT, Model};
use crate::centre::Centre;
use crate::container::{Container, Tensor};
use crate::error::{Error, FormatError, Result};

const KEY: &str = "cameras";
const FIRST_VERSION: u32 = 2;
const MAX_CAMERAS: usize = 4096;

/// A camera whose embeddings are centred, from [`Calibration`](crate::Calibration).
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Camera {
    /// What [`Crop::in_domain`](crate::Crop::in_domain) calls it.
    pub name: String,
    /// The domain whose statistics the network uses for it, in place of the mean path.
    pub domain: Option<String>,
    /// The similarity that one pair of different people in a thousand reaches, between centred embeddings. There is none
    /// if the camera was measured on crops, which do not say who was in one frame.
    pub threshold: Option<f32>,
    /// The same between embeddings that are not centred.
    pub uncentred_threshold: Option<f32>,
    /// The name of the tensor that holds its mean.
    pub(crate) mean: String,
}

/// Checks all but the tensors.
pub(super) fn read(container: &Container, domains: &[Domain]) -> Result<Vec<Camera>, FormatError> {
    if container.version < FIRST_VERSION || container.text(KEY).is_err() {
        return Ok(Vec::new());
    }
    let cameras: Vec<Camera> = container.json(KEY)?;
    FormatError::unless_within("cameras", cameras.len() as u64, MAX_CAMERAS as u64)?;
    let domains: BTreeSet<_> = domains.iter().map(|domain| &domain.name).collect();
    let mut names = BTreeSet::new();
    for (index, Camera { name, domain, threshold, uncentred_threshold, mean }) in cameras.iter().enumerate() {
        let cause = if name.is_empty() || domains.contains(name) || !names.insert(name) {
            "has no name of its own"
        } else if domain.as_ref().is_some_and(|domain| !domains.contains(domain)) {
            "names a domain that the model lacks"
        } else if [threshold, uncentred_threshold].into_iter().flatten().any(|value| !(-1.0..=1.0).contains(value)) {
            "has a threshold that is not from -1 to 1"
        } else if *mean != tensor_name(index) {
            "does not name its own mean"
        } else {
            continue;
        };
        return Err(FormatError::Metadata { key: KEY, cause: format!("the camera {name:?} {cause}") });
    }
    Ok(cameras)
}

fn tensor_name(index: usize) -> String {
    format!("{KEY}.{index}.mean")
}

pub(super) fn centre_of(camera: &Camera, mean: &Tensor, dimension: usize) -> Result<Centre, FormatError> {
    mean.expect_shape(&camera.mean, &[Some(dimension)])?;
    Centre::new(mean.values()).ok_or_else(|| bad_values(&camera.mean, "is too long for a mean of embeddings"))
}

impl Model {
    /// The cameras whose mean embeddings it knows.
    pub fn cameras(&self) -> &[Camera] {
        &self.0.cameras
    }

    /// The one of its [`cameras`](Self::cameras) that has this name.
    pub fn camera(&self, name: &str) -> Option<&Camera> {
        self.cameras().iter().find(|camera| camera.name == name)
    }

    /// Whether its embeddings are centred, which they are at first if it has [`cameras`](Self::cameras).
    ///
    /// Every crop must then be [in](crate::Crop::in_domain) one of them, and it opens only galleries of centred rows.
    pub fn is_centred(&self) -> bool {
        self.1 && !self.cameras().is_empty()
    }

    /// The same model, with its cameras' means subtracted or not. Without, it gives the embeddings that it gave before it
    /// had cameras, and opens their galleries. A policy is enrolled from those.
    #[must_use]
    pub fn with_centring(&self, is_centred: bool) -> Self {
        Self(self.0.clone(), is_centred)
    }

    /// The mean of the [thresholds](Camera::threshold) that its cameras store, if it is centred.
    pub fn match_threshold(&self) -> Option<f32> {
        self.mean_over_cameras(|camera| camera.threshold).filter(|_| self.is_centred())
    }

    /// The embedding that a crop in `domain` had before it was centred to `embedding`.
    pub fn uncentred(&self, domain: Option<&str>, embedding: &[f32]) -> Result<Vec<f32>> {
        Ok(self.centre(domain)?.map_or_else(|| embedding.into(), |centre| centre.restore(embedding)))
    }

    /// The mean of the thresholds that its cameras store for embeddings that are not centred, which suits a policy.
    pub fn uncentred_threshold(&self) -> Option<f32> {
        self.mean_over_cameras(|camera| camera.uncentred_threshold)
    }

    fn mean_over_cameras(&self, value: fn(&Camera) -> Option<f32>) -> Option<f32> {
        let stored: Vec<_> = self.cameras().iter().filter_map(value).collect();
        (!stored.is_empty()).then(|| stored.iter().sum::<f32>() / stored.len() as f32)
    }

    /// Each camera's mean, or none if the model is not centred.
    pub(crate) fn centres(&self) -> &[Centre] {
        if self.is_centred() { &self.0.centres } else { &[] }
    }

    /// What is subtracted from the embedding of a crop in `domain`.
    pub(crate) fn centre(&self, domain: Option<&str>) -> Result<Option<&Centre>> {
        match self.cameras().iter().zip(self.centres()).find(|(camera, _)| Some(camera.name.as_str()) == domain) {
            None if self.is_centred() => Err(Error::InvalidInput(format!(
                "the model centres its embeddings, so the domain must be one of its cameras, {:?}",
                self.cameras().iter().map(|camera| &camera.name).collect::<Vec<_>>()
            ))),
            found => Ok(found.map(|(_, centre)| centre)),
        }
    }

    /// A copy with one more camera, whose `mean` field is filled in here.
    pub(crate) fn with_camera(&self, camera: Camera, centre: &Centre) -> Result<Self> {
        let camera = Camera { mean: tensor_name(self.cameras().len()), ..camera };
        let mut tensors: BTreeMap<_, _> = self.0.tensors().collect();
        let mean = Tensor::from_values(&[self.dimension()], centre.mean());
        if tensors.insert(camera.mean.clone(), mean).is_some() {
            return Err(Error::InvalidInput(format!("the network has a tensor called {:?} already", camera.mean)));
        }
        let mut metadata = self.0.container.metadata();
        metadata.extend(FORMAT.metadata(self.0.container.version.max(FIRST_VERSION)));
        let cameras = serde_json::to_string(&[self.cameras(), &[camera]].concat());
        metadata.insert(KEY.into(), cameras.expect("strings and numbers always make JSON"));
        Self::adapted(tensors, metadata)
    }
}
