//! A model's domain rows: finding one by name, and adding one.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::Xxh3;

use super::schema::{self, Domain, DomainTensors};
use super::{Contents, Model};
use crate::container::Tensor;
use crate::error::{Error, Result};

/// The mean and variance of each channel that enters one CSBN.
pub(crate) struct ChannelStatistics {
    pub mean: Vec<f32>,
    pub variance: Vec<f32>,
}

pub(super) fn tensors_in(nodes: Vec<schema::Node>) -> Vec<DomainTensors> {
    let of_node = |node: schema::Node| match node.op {
        schema::Op::Cfd {
            csbn: Some(schema::Norm { statistics: schema::Statistics::Domain(tensors), .. }), ..
        } => Some(tensors),
        _ => None,
    };
    nodes.into_iter().filter_map(of_node).collect()
}

impl Contents {
    pub(super) fn trained_rows(&self, tensor: &Tensor) -> Vec<Vec<f32>> {
        let values = tensor.values();
        let rows = values.chunks(tensor.shape[1]).zip(&self.domains);
        rows.filter(|(_, domain)| domain.trained).map(|(row, _)| row.to_vec()).collect()
    }

    fn mean_trained_row(&self, tensor: &Tensor) -> Vec<f32> {
        let rows = self.trained_rows(tensor);
        (0..tensor.shape[1]).map(|c| rows.iter().map(|row| row[c]).sum::<f32>() / rows.len() as f32).collect()
    }
}

impl Model {
    /// Fails unless the model has a domain or a [camera](Self::cameras) of this name.
    pub fn check_domain(&self, name: &str) -> Result<()> {
        self.domain_row(Some(name)).map(drop)
    }

    /// Row 0 is the mean path.
    pub(crate) fn domain_row(&self, name: Option<&str>) -> Result<usize> {
        let of_camera = |name| self.camera(name).map_or(Some(name), |camera| camera.domain.as_deref());
        let Some(name) = name.and_then(of_camera) else { return Ok(0) };
        let names = self.domains().iter().map(|domain| &domain.name);
        let index = names.clone().position(|known| known == name);
        let known = names.chain(self.cameras().iter().map(|camera| &camera.name));
        index
            .map(|index| index + 1)
            .ok_or_else(|| Error::UnknownDomain { name: name.into(), known: known.cloned().collect() })
    }

    /// Tells a row's statistics from any other's, in any model with this fingerprint. The mean path's is "".
    pub(crate) fn domain_signature(&self, row: usize) -> String {
        let Some((index, domain)) = row.checked_sub(1).map(|index| (index, &self.domains()[index])) else {
            return String::new();
        };
        let mut hash = Xxh3::new();
        // Two adapted copies may give one name to different statistics.
        for name in self.0.domain_tensors.iter().filter(|_| !domain.trained).flat_map(DomainTensors::names) {
            if let Ok(tensor) = self.0.container.tensor(name) {
                hash.update(bytemuck::cast_slice(&tensor.values()[index * tensor.shape[1]..][..tensor.shape[1]]));
            }
        }
        format!("{}#{:016x}", domain.name, hash.digest())
    }

    /// A copy with one more domain, outside the mean path. Its γ and β are the training domains' mean, and so are the
    /// statistics of the norms that `measured` does not reach yet.
    pub(crate) fn with_domain(&self, name: &str, measured: &[ChannelStatistics]) -> Result<Self> {
        let contents = &self.0;
        let original: BTreeMap<_, _> = contents.tensors().collect();
        let mut tensors = original.clone();
        for (index, names) in contents.domain_tensors.iter().enumerate() {
            let statistics = measured.get(index);
            let rows = [None, None, statistics.map(|s| &s.mean), statistics.map(|s| &s.variance)];
            for (name, row) in names.names().into_iter().zip(rows) {
                let old = &original[name];
                let row = row.cloned().unwrap_or_else(|| contents.mean_trained_row(old));
                let longer = Tensor::from_values(&[old.shape[0] + 1, old.shape[1]], &[old.values(), row].concat());
                tensors.insert(name.clone(), longer);
            }
        }
        let domains = [self.domains(), &[Domain { name: name.into(), trained: false }]].concat();
        let mut metadata = contents.container.metadata();
        metadata.insert("domains".into(), serde_json::json!(domains).to_string());
        Self::adapted(tensors, metadata)
    }
}
