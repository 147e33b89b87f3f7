//! The model file: memory-mapped, and fully validated when it is opened.

pub(crate) mod builder;
mod cameras;
mod domains;
pub(crate) mod graph;
mod parameters;
#[cfg(test)]
pub(crate) mod random;
mod ranges;
pub(crate) mod schema;
mod validate;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

pub use self::cameras::Camera;
pub(crate) use self::domains::ChannelStatistics;
use self::graph::Node;
use self::parameters::Parameters;
pub(crate) use self::ranges::{LARGEST_VALUE, Ranges};
use self::schema::DomainTensors;
pub use self::schema::{Domain, InputSpec};
pub(crate) use self::validate::{MAX_CHANNELS, check_input};
pub(crate) use self::writer::ModelWriter;
use crate::atomic_file::AtomicFile;
use crate::centre::Centre;
use crate::container::{self, Bytes, Container, Format, Tensor};
use crate::error::{Error, FormatError, Result};

const FORMAT: Format = Format { name: container::MODEL_FORMAT, newest: 2 };

/// A network with its weights and preprocessing. Clones are cheap and share the file.
#[derive(Clone)]
pub struct Model(
    Arc<Contents>,
    /// Whether the means of its cameras, if it has any, are subtracted.
    bool,
);

struct Contents {
    /// What errors call it.
    path: PathBuf,
    container: Container,
    architecture: String,
    input: InputSpec,
    domains: Vec<Domain>,
    /// For each norm with domain statistics, in the order that they run.
    domain_tensors: Vec<DomainTensors>,
    adapter_tensors: Vec<String>,
    cameras: Vec<Camera>,
    /// For each camera.
    centres: Vec<Centre>,
    ranges: Option<Ranges>,
    nodes: Vec<Node>,
}

impl Model {
    /// Opens and validates a model file.
    ///
    /// The file is memory-mapped. While the model lives, replace the file by renaming, never by writing into it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::open(container::map_file(path.as_ref())?, path.as_ref())
    }

    /// Validates a model that is already in memory. Errors call it `label`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static, label: &str) -> Result<Self> {
        Self::open(Arc::new(bytes), label)
    }

    /// The built-in starter model: a small CFD network, trained on data that is for research only.
    #[cfg(feature = "starter-model")]
    pub fn starter() -> Result<Self> {
        static BYTES: &[u8] = include_bytes!("../../weights/starter.safetensors");
        Self::from_bytes(BYTES, "the starter model")
    }

    fn open(bytes: Bytes, path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let contents = Contents::read(bytes, &path).map_err(|fault| Error::Format { path, fault })?;
        Ok(Self(Arc::new(contents), true))
    }

    fn adapted(tensors: BTreeMap<String, Tensor>, metadata: HashMap<String, String>) -> Result<Self> {
        let bytes = safetensors::serialize(tensors, Some(metadata));
        Self::from_bytes(bytes.map_err(|cause| Error::InvalidInput(cause.to_string()))?, "the adapted model")
    }

    /// Writes the model file, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut file = AtomicFile::create(path.as_ref())?;
        file.write_all(self.0.container.bytes()).map_err(Error::io(path.as_ref()))?;
        file.commit()
    }

    /// The exporter's label for the network, such as `cfd-r50`.
    pub fn architecture(&self) -> &str {
        &self.0.architecture
    }

    /// The size and normalisation of the network's input.
    pub fn input(&self) -> &InputSpec {
        &self.0.input
    }

    /// The data sets and cameras that have their own statistics.
    pub fn domains(&self) -> &[Domain] {
        &self.0.domains
    }

    /// The number of values in an embedding.
    pub fn dimension(&self) -> usize {
        self.0.nodes.last().map_or(0, |embedding| embedding.shape.channels)
    }

    /// The number of values in all tensors.
    pub fn parameter_count(&self) -> usize {
        self.0.tensors().map(|(_, tensor)| tensor.len()).sum()
    }

    /// Identifies the embedding space: embeddings can be compared when their models' fingerprints are equal, and both or
    /// neither are [centred](Self::is_centred).
    ///
    /// Cameras and 8-bit ranges that were added to a model do not change it. It guards against mix-ups, not against forgery.
    pub fn fingerprint(&self) -> String {
        if !self.has_adapters() {
            return self.frozen_fingerprint();
        }
        self.0.hash(&[&self.frozen_fingerprint(), self.0.text("adapters")], true)
    }

    /// The fingerprint of the model without its adapters.
    pub fn frozen_fingerprint(&self) -> String {
        self.0.hash(&[self.0.text("input"), self.0.text("graph")], false)
    }

    /// Whether it has SANER's forget and retain adapters, and so needs a [`Policy`](crate::Policy) to run.
    pub fn has_adapters(&self) -> bool {
        !self.0.adapter_tensors.is_empty()
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.0.nodes
    }

    /// What errors call it.
    pub(crate) fn path(&self) -> &Path {
        &self.0.path
    }

    pub(crate) fn error(&self, fault: FormatError) -> Error {
        Error::Format { path: self.0.path.clone(), fault }
    }
}

impl Contents {
    fn read(bytes: Bytes, path: &Path) -> Result<Self, FormatError> {
        let container = Container::open(bytes, &FORMAT)?;
        let input = container.json("input")?;
        check_input(&input)?;
        let domains: Vec<Domain> = container.json("domains")?;
        validate::check_domains(&domains)?;
        let stored: Vec<schema::Node> = container.json("graph")?;
        let adapters: BTreeMap<String, schema::Adapters> =
            if container.text("adapters").is_ok() { container.json("adapters")? } else { BTreeMap::new() };
        let (cameras, mut parameters) = (cameras::read(&container, &domains)?, Parameters::new(&container, &domains));
        let means = cameras.iter().map(|camera| parameters.tensor(&camera.mean, &[None]));
        let means = means.collect::<Result<Vec<_>, _>>()?;
        let nodes = validate::resolve(&stored, &adapters, &input, parameters)?;
        let dimension = nodes.last().map_or(0, |embedding| embedding.shape.channels);
        let centres = cameras.iter().zip(&means).map(|(camera, mean)| cameras::centre_of(camera, mean, dimension));
        let centres = centres.collect::<Result<_, _>>()?;
        let architecture = container.text("architecture")?.to_owned();
        let each_adapter = adapters.into_values().flat_map(|both| [both.retain, both.forget]);
        let adapter_tensors = each_adapter.flat_map(|adapter| [adapter.down, adapter.up]).collect();
        let domain_tensors = domains::tensors_in(stored);
        Ok(Self {
            path: path.into(),
            ranges: ranges::read(&container, &nodes)?,
            container,
            architecture,
            input,
            domains,
            domain_tensors,
            adapter_tensors,
            cameras,
            centres,
            nodes,
        })
    }

    fn text(&self, key: &'static str) -> &str {
        self.container.text(key).unwrap_or_default()
    }

    /// Hashes `texts`, then either the adapters' tensors or all the others.
    fn hash(&self, texts: &[&str], of_adapters: bool) -> String {
        let mut hash = Xxh3::new();
        texts.iter().for_each(|text| hash.update(text.as_bytes()));
        let of_network = self.tensors().filter(|(name, _)| self.cameras.iter().all(|camera| camera.mean != *name));
        for (name, tensor) in of_network.filter(|(name, _)| self.adapter_tensors.contains(name) == of_adapters) {
            hash.update(name.as_bytes());
            if self.domain_tensors.iter().any(|tensors| tensors.names().contains(&&name)) {
                self.trained_rows(&tensor).iter().for_each(|row| hash.update(bytemuck::cast_slice(row)));
            } else {
                hash.update(tensor.bytes());
            }
        }
        format!("{:032x}", hash.digest128())
    }

    fn tensors(&self) -> impl Iterator<Item = (String, Tensor)> {
        let names = self.container.sorted_names().into_iter();
        names.filter_map(|name| self.container.tensor(&name).ok().map(|tensor| (name, tensor)))
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Model");
        fields.field("architecture", &self.architecture()).field("input", self.input()).finish_non_exhaustive()
    }
}
