//! Tensors whose values are known before any picture is: weights, and the sizes that shape arithmetic works on.

use std::path::{Component, Path};
use std::rc::Rc;

use half::{bf16, f16};
use rten_onnx::onnx::{DataLocation, DataType, TensorProto};

use super::budget::Budget;
use super::call::{Lowered, require};
use crate::container::map_file;

const MAX_AXES: usize = 16;

/// Integers are held as floats too, which is exact for any size that the engine runs.
#[derive(Clone)]
pub(super) struct Constant {
    pub shape: Vec<usize>,
    pub values: Rc<[f32]>,
    pub is_integer: bool,
}

pub(super) fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}

/// Work on shapes grows with the square of their length.
pub(super) fn check_axes(count: usize) -> Lowered<()> {
    if count <= MAX_AXES { Ok(()) } else { Err(format!("has {count} axes, and the limit is {MAX_AXES}")) }
}

impl Constant {
    pub fn integers(shape: Vec<usize>, values: impl IntoIterator<Item = i64>) -> Self {
        Self { shape, values: values.into_iter().map(|value| value as f32).collect(), is_integer: true }
    }

    pub fn floats(shape: Vec<usize>, values: &[f32]) -> Self {
        Self { shape, values: values.into(), is_integer: false }
    }

    pub fn as_integers(&self) -> Vec<i64> {
        self.values.iter().map(|&value| value as i64).collect()
    }

    pub fn scalar(&self) -> Lowered<f32> {
        require(self.values.len() == 1, "it needs a single number").map(|()| self.values[0])
    }

    /// `beside` has the model's folder, in which large weights may be kept.
    pub fn read(tensor: &TensorProto, beside: Option<(&Path, &mut Budget)>) -> Lowered<Self> {
        check_axes(tensor.dims.len())?;
        let kind = tensor.data_type.unwrap_or(DataType(0));
        let values: Rc<[f32]> = if tensor.data_location == Some(DataLocation::EXTERNAL) {
            let (folder, budget) = beside.ok_or("is kept in another file")?;
            read_external(tensor, kind, folder, budget)?
        } else if let Some(bytes) = &tensor.raw_data {
            decode(kind, &bytes.borrow())?
        } else {
            match kind {
                DataType::FLOAT => tensor.float_data.as_slice().into(),
                DataType::DOUBLE => tensor.double_data.iter().map(|&value| value as f32).collect(),
                DataType::FLOAT16 => tensor.int32_data.iter().map(|&bits| f16::from_bits(bits as u16).into()).collect(),
                DataType::BFLOAT16 => {
                    tensor.int32_data.iter().map(|&bits| bf16::from_bits(bits as u16).into()).collect()
                }
                DataType::INT32 | DataType::BOOL => tensor.int32_data.iter().map(|&value| value as f32).collect(),
                DataType::INT64 => tensor.int64_data.iter().map(|&value| value as f32).collect(),
                _ => decode(kind, &[])?,
            }
        };
        let shape: Vec<_> = tensor.dims.iter().map(|&size| size as usize).collect();
        let fits = element_count(&shape) == Some(values.len());
        require(fits, &format!("has {} values, which is not its shape {:?}", values.len(), tensor.dims))?;
        Ok(Self { shape, values, is_integer: is_integer(kind) })
    }
}

pub(super) fn is_integer(kind: DataType) -> bool {
    !matches!(kind, DataType::FLOAT | DataType::FLOAT16 | DataType::BFLOAT16 | DataType::DOUBLE)
}

fn decode(kind: DataType, bytes: &[u8]) -> Lowered<Rc<[f32]>> {
    fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Rc<[f32]> {
        bytes.as_chunks().0.iter().copied().map(value).collect()
    }
    Ok(match kind {
        DataType::FLOAT => each(bytes, f32::from_le_bytes),
        DataType::FLOAT16 => each(bytes, |bytes| f16::from_le_bytes(bytes).into()),
        DataType::BFLOAT16 => each(bytes, |bytes| bf16::from_le_bytes(bytes).into()),
        DataType::DOUBLE => each(bytes, |bytes| f64::from_le_bytes(bytes) as f32),
        DataType::INT32 => each(bytes, |bytes| i32::from_le_bytes(bytes) as f32),
        DataType::INT64 => each(bytes, |bytes| i64::from_le_bytes(bytes) as f32),
        DataType::BOOL => each(bytes, |[byte]| byte.into()),
        _ => {
            return Err(format!(
                "is {}; quantised and other such types are not supported",
                kind.name().unwrap_or("of no known type")
            ));
        }
    })
}

fn read_external(tensor: &TensorProto, kind: DataType, folder: &Path, budget: &mut Budget) -> Lowered<Rc<[f32]>> {
    let field = |key| tensor.external_data.iter().find(|entry| entry.key.as_deref() == Some(key))?.value.as_deref();
    let number = |key| field(key).map(str::parse::<usize>).transpose().map_err(|_| format!("has a bad {key}"));
    let location = Path::new(field("location").unwrap_or_default());
    let stays_inside = location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    require(stays_inside, &format!("is kept in {location:?}, which is outside the model's folder"))?;
    let file = map_file(&folder.join(location)).map_err(|cause| format!("is kept in {cause}"))?;
    let (rest, length) = ((*file).as_ref().get(number("offset")?.unwrap_or(0)..), number("length")?);
    let bytes = rest.and_then(|rest| rest.get(..length.unwrap_or(rest.len())));
    let bytes = bytes.ok_or_else(|| format!("is kept in {location:?}, which is cut short"))?;
    budget.add_file(folder.join(location), (*file).as_ref().len());
    budget.spend(bytes.len() / 2)?;
    decode(kind, bytes)
}
