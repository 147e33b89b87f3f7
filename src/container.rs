//! The safetensors container, and the metadata that says what kind of file it is.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::f16;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;

use crate::error::{Error, FormatError, Result};
use crate::foreign;

pub(crate) const MODEL_FORMAT: &str = "reid-engine-model";
/// Parsed, a header can take fifty times its size.
const MAX_HEADER_BYTES: u64 = 1 << 24;

pub(crate) type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

pub(crate) fn map_file(path: &Path) -> Result<Bytes> {
    let kind = path.metadata().map_err(Error::io(path))?.file_type();
    // Opening a pipe would wait for a writer, and it could not be mapped anyway.
    if !kind.is_file() {
        let cause = if kind.is_dir() { ErrorKind::IsADirectory.into() } else { io::Error::other("not a regular file") };
        return Err(Error::io(path)(cause));
    }
    let map = File::open(path).and_then(|file| map_open_file(&file)).map_err(Error::io(path))?;
    foreign::refuse_lfs_pointer((*map).as_ref()).map_err(|fault| Error::Format { path: path.into(), fault })?;
    Ok(map)
}

pub(crate) fn map_open_file(file: &File) -> io::Result<Bytes> {
    // SAFETY: the map is only read. Our writers replace files by renaming, and `Model::load` tells callers not to
    // rewrite one in place.
    Ok(Arc::new(unsafe { memmap2::Mmap::map(file) }?))
}

pub(crate) fn check_header_length(bytes: u64) -> Result<(), FormatError> {
    FormatError::unless_within("bytes of metadata", bytes, MAX_HEADER_BYTES)
}

pub(crate) fn check_header_size(file: &[u8]) -> Result<(), FormatError> {
    // A length past the end means that the file is cut short or is not safetensors, which parsing reports.
    let length = file.first_chunk().map(|&bytes| u64::from_le_bytes(bytes)).filter(|&bytes| bytes < file.len() as u64);
    check_header_length(length.unwrap_or(0))
}

/// Whether its header is not JSON. The parser would take the first bytes for a length, and blame that.
fn is_another_kind(file: &[u8]) -> bool {
    file.get(size_of::<u64>()..)
        .and_then(|header| header.trim_ascii_start().first())
        .is_some_and(|&first| first != b'{')
}

/// A kind of file. The engine reads every version of it from 1 to `newest`.
pub(crate) struct Format {
    pub name: &'static str,
    pub newest: u32,
}

impl Format {
    /// `version` is the lowest that holds the file's content, so that older engines open all that they can.
    pub fn metadata(&self, version: u32) -> HashMap<String, String> {
        HashMap::from([("format".into(), self.name.into()), ("format_version".into(), version.to_string())])
    }
}

pub(crate) struct Container {
    bytes: Bytes,
    data_start: usize,
    header: Metadata,
    pub version: u32,
}

impl Container {
    pub fn open(bytes: Bytes, format: &Format) -> Result<Self, FormatError> {
        if is_another_kind((*bytes).as_ref()) {
            let known = foreign::mistaken_for_model((*bytes).as_ref()).filter(|_| format.name == MODEL_FORMAT);
            return Err(known.unwrap_or(FormatError::Container("it starts like another kind of file".into())));
        }
        check_header_size((*bytes).as_ref())?;
        let (header_length, header) =
            SafeTensors::read_metadata((*bytes).as_ref()).map_err(|cause| FormatError::Container(cause.to_string()))?;
        let container = Self { bytes, data_start: size_of::<u64>() + header_length, header, version: 1 };
        match container.text("format") {
            Ok(found) if found == format.name => {}
            other => {
                let found = other.map_or("missing".into(), |found| format!("{found:?}"));
                return Err(FormatError::WrongKind { expected: format.name, found });
            }
        }
        let found = container.text("format_version")?;
        match (1..=format.newest).find(|version| version.to_string() == found) {
            Some(version) => Ok(Self { version, ..container }),
            None => Err(FormatError::Version { found: found.into(), supported: format.newest }),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    pub fn metadata(&self) -> HashMap<String, String> {
        self.header.metadata().clone().unwrap_or_default()
    }

    pub fn text(&self, key: &'static str) -> Result<&str, FormatError> {
        let value = self.header.metadata().as_ref().and_then(|metadata| metadata.get(key));
        value.map(String::as_str).ok_or(FormatError::Metadata { key, cause: "it is missing".into() })
    }

    pub fn json<T: DeserializeOwned>(&self, key: &'static str) -> Result<T, FormatError> {
        serde_json::from_str(self.text(key)?).map_err(|cause| FormatError::Metadata { key, cause: cause.to_string() })
    }

    pub fn optional_json<T: DeserializeOwned>(&self, key: &'static str) -> Result<Option<T>, FormatError> {
        self.text(key).is_ok().then(|| self.json(key)).transpose()
    }

    pub fn sorted_names(&self) -> Vec<String> {
        let mut names = self.header.offset_keys();
        names.sort();
        names
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor, FormatError> {
        let info = self.header.info(name).ok_or_else(|| FormatError::MissingTensor(name.into()))?;
        let range = self.data_start + info.data_offsets.0..self.data_start + info.data_offsets.1;
        Ok(Tensor { file: self.bytes.clone(), range, dtype: info.dtype, shape: info.shape.clone() })
    }
}

/// A tensor that stays in its file until a back end packs it.
#[derive(Clone)]
pub(crate) struct Tensor {
    file: Bytes,
    range: Range<usize>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Tensor {
    pub fn from_values(shape: &[usize], values: &[f32]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len());
        let bytes: Vec<u8> = bytemuck::cast_slice(values).to_vec();
        Self { range: 0..bytes.len(), file: Arc::new(bytes), dtype: Dtype::F32, shape: shape.to_vec() }
    }

    pub fn bytes(&self) -> &[u8] {
        &(*self.file).as_ref()[self.range.clone()]
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The values of an fp16 or fp32 tensor.
    pub fn values(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::F16 => {
                half::slice::HalfFloatSliceExt::to_f32_vec(&bytemuck::pod_collect_to_vec::<u8, f16>(self.bytes())[..])
            }
            _ => bytemuck::pod_collect_to_vec(self.bytes()),
        }
    }

    pub fn is_finite(&self) -> bool {
        // A fold, unlike `all`, vectorises.
        match self.dtype {
            Dtype::F16 => {
                self.bytes().as_chunks().0.iter().fold(true, |all, &x| all & f16::from_le_bytes(x).is_finite())
            }
            _ => self.bytes().as_chunks().0.iter().fold(true, |all, &x| all & f32::from_le_bytes(x).is_finite()),
        }
    }

    pub fn expect(&self, name: &str, dtype: Dtype, shape: &[Option<usize>]) -> Result<(), FormatError> {
        if self.dtype != dtype {
            let cause = format!("is {}, but {dtype} is needed", self.dtype);
            return Err(FormatError::TensorValues { name: name.into(), cause });
        }
        self.expect_shape(name, shape)
    }

    /// Fails unless the shape is `expected`, in which `None` is any size but zero.
    pub fn expect_shape(&self, name: &str, expected: &[Option<usize>]) -> Result<(), FormatError> {
        let fits = |(&size, wanted): (&usize, &Option<usize>)| wanted.map_or(size > 0, |wanted| wanted == size);
        if self.shape.len() == expected.len() && self.shape.iter().zip(expected).all(fits) {
            return Ok(());
        }
        let sizes: Vec<_> = expected.iter().map(|size| size.map_or("_".into(), |size| size.to_string())).collect();
        let expected = format!("[{}]", sizes.join(", "));
        Err(FormatError::TensorShape { name: name.into(), found: self.shape.clone(), expected })
    }
}

impl safetensors::View for Tensor {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> std::borrow::Cow<'_, [u8]> {
        self.bytes().into()
    }

    fn data_len(&self) -> usize {
        self.range.len()
    }
}
