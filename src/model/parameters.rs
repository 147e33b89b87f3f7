//! Reads the tensors that a graph names, checking each and remembering which were used.

use std::collections::HashSet;

use safetensors::Dtype;

use super::graph::{
    Activation, Adapter, Affine, Excitation, MAX_RANK, NORM_EPSILON, Norm, SPATIAL_KERNEL, SpatialGate, Statistics,
};
use super::schema::{self, Domain, DomainTensors};
use crate::container::{Container, Tensor};
use crate::error::{FormatError, Result};

const MAX_TENSOR_VALUES: usize = 1 << 28;
const MAX_IMPLIED_VALUES: usize = 1 << 28;

pub(super) struct Parameters<'a> {
    container: &'a Container,
    domains: &'a [Domain],
    used: HashSet<String>,
    implied: usize,
}

pub(super) fn bad_values(name: &str, cause: impl Into<String>) -> FormatError {
    FormatError::TensorValues { name: name.into(), cause: cause.into() }
}

impl<'a> Parameters<'a> {
    pub fn new(container: &'a Container, domains: &'a [Domain]) -> Self {
        Self { container, domains, used: HashSet::new(), implied: 0 }
    }

    /// That of the file's format.
    pub fn version(&self) -> u32 {
        self.container.version
    }

    /// Counts weights that take memory but no room in the file.
    pub fn count_implied(&mut self, values: usize) -> Result<(), FormatError> {
        self.implied += values;
        FormatError::unless_within(
            "or more weights that it does not store",
            self.implied as u64,
            MAX_IMPLIED_VALUES as u64,
        )
    }

    pub fn tensor(&mut self, name: &str, shape: &[Option<usize>]) -> Result<Tensor, FormatError> {
        let tensor = self.container.tensor(name)?;
        if !matches!(tensor.dtype, Dtype::F16 | Dtype::F32) {
            return Err(bad_values(name, format!("is {}, but F16 or F32 is needed", tensor.dtype)));
        }
        tensor.expect_shape(name, shape)?;
        if tensor.len() > MAX_TENSOR_VALUES {
            return Err(bad_values(name, format!("has {} values, and the limit is {MAX_TENSOR_VALUES}", tensor.len())));
        }
        if !self.used.insert(name.into()) {
            self.count_implied(tensor.len())?;
        } else if !tensor.is_finite() {
            return Err(bad_values(name, "holds NaN or infinity"));
        }
        Ok(tensor)
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>, FormatError> {
        Ok(self.tensor(name, &[Some(length)])?.values())
    }

    pub fn affine(&mut self, names: &schema::Affine, channels: usize) -> Result<Affine, FormatError> {
        Ok(Affine { weight: self.vector(&names.weight, channels)?, bias: self.vector(&names.bias, channels)? })
    }

    pub fn norm(&mut self, names: Option<&schema::Norm>, channels: usize) -> Result<Norm, FormatError> {
        let mut norm = Norm::identity(channels);
        let Some(names) = names else { return Ok(norm) };
        norm.statistics = match &names.statistics {
            schema::Statistics::Domain(tensors) => Statistics::Domain(self.domain_rows(tensors, channels)?),
            schema::Statistics::Instance(affine) => Statistics::Instance(self.affine(affine, channels)?),
            schema::Statistics::Folded(affine) => Statistics::Folded(self.affine(affine, channels)?),
        };
        if let Some(centre) = &names.centre {
            norm.centre = self.vector(centre, channels)?;
        }
        if let Some(gate) = &names.gate {
            norm.gate = self.affine(gate, channels)?;
        }
        Ok(norm)
    }

    fn trained_domains(&self) -> Result<usize, FormatError> {
        let missing =
            || FormatError::Metadata { key: "domains", cause: "per-domain tensors need a trained domain".into() };
        Some(self.domains.iter().filter(|domain| domain.trained).count()).filter(|&count| count > 0).ok_or_else(missing)
    }

    /// From a row for each trained domain: their mean, then a row for every domain. Untrained ones take the mean.
    pub fn domain_offsets(&mut self, name: &str, channels: usize) -> Result<Vec<f32>, FormatError> {
        let trained = self.trained_domains()?;
        let stored = self.tensor(name, &[Some(trained), Some(channels)])?.values();
        self.count_implied((self.domains.len() - trained) * channels)?;
        let mean: Vec<_> =
            (0..channels).map(|c| stored[c..].iter().step_by(channels).sum::<f32>() / trained as f32).collect();
        let mut stored = stored.chunks(channels);
        let rows = self.domains.iter().map(|domain| domain.trained.then(|| stored.next()).flatten().unwrap_or(&mean));
        Ok(mean.iter().chain(rows.flatten()).copied().collect())
    }

    fn domain_rows(&mut self, names: &DomainTensors, channels: usize) -> Result<Vec<Affine>, FormatError> {
        let trained = self.trained_domains()?;
        let shape = [Some(self.domains.len()), Some(channels)];
        let [weight, bias, mean, variance] = names.names().map(|name| self.tensor(name, &shape));
        let [weight, bias, mean, variance] = [weight?, bias?, mean?, variance?].map(|tensor| tensor.values());
        if variance.iter().any(|&variance| variance < 0.0) {
            return Err(bad_values(&names.variance, "holds a negative variance"));
        }

        let mut rows = vec![Affine::uniform(channels, 0.0, 0.0); 1 + self.domains.len()];
        for i in 0..weight.len() {
            let (domain, channel) = (i / channels, i % channels);
            let scale = weight[i] / (variance[i] + NORM_EPSILON).sqrt();
            let shift = bias[i] - scale * mean[i];
            (rows[1 + domain].weight[channel], rows[1 + domain].bias[channel]) = (scale, shift);
            if self.domains[domain].trained {
                rows[0].weight[channel] += scale / trained as f32;
                rows[0].bias[channel] += shift / trained as f32;
            }
        }
        Ok(rows)
    }

    pub fn excitation(
        &mut self,
        fc1: &schema::Affine,
        fc2: &schema::Affine,
        channels: usize,
    ) -> Result<Excitation, FormatError> {
        let squeeze = self.tensor(&fc1.weight, &[None, Some(channels)])?;
        let hidden = squeeze.shape[0];
        if hidden > channels {
            return Err(bad_values(&fc1.weight, "has more hidden units than channels"));
        }
        let expand = self.tensor(&fc2.weight, &[Some(channels), Some(hidden)])?.values();
        let transposed = (0..hidden).flat_map(|unit| expand.iter().skip(unit).step_by(hidden).copied()).collect();
        Ok(Excitation {
            squeeze: Affine { weight: squeeze.values(), bias: self.vector(&fc1.bias, hidden)? },
            expand: Affine { weight: transposed, bias: self.vector(&fc2.bias, channels)? },
            activation: Activation::Relu,
            is_hard: false,
        })
    }

    pub fn spatial_gate(&mut self, names: &schema::Affine) -> Result<SpatialGate, FormatError> {
        let weight = self.tensor(&names.weight, &[1, 2, SPATIAL_KERNEL, SPATIAL_KERNEL].map(Some))?.values();
        Ok(SpatialGate { weight, bias: self.vector(&names.bias, 1)?[0] })
    }

    pub fn adapter(&mut self, names: &schema::Adapter, inputs: usize, outputs: usize) -> Result<Adapter, FormatError> {
        let down = self.tensor(&names.down, &[None, Some(inputs)])?;
        let rank = down.shape[0];
        if rank > MAX_RANK || !names.scale.is_finite() {
            return Err(bad_values(&names.down, format!("needs a finite scale and a rank of at most {MAX_RANK}")));
        }
        Ok(Adapter { up: self.tensor(&names.up, &[Some(outputs), Some(rank)])?, down, scale: names.scale })
    }

    pub fn expect_all_used(&self) -> Result<(), FormatError> {
        let unused = self.container.sorted_names().into_iter().find(|name| !self.used.contains(name));
        unused.map_or(Ok(()), |name| Err(FormatError::UnusedTensor(name)))
    }
}
