//! Reads where a DLPack tensor lies, without taking it over: its capsule keeps it alive, and frees it.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const UNSIGNED: u8 = 1;

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: usize,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// Null if the tensor is contiguous.
    strides: *const i64,
    byte_offset: u64,
}

/// The address, shape and strides of a tensor of bytes.
#[pyfunction]
pub fn describe_dlpack(capsule: &Bound<PyCapsule>) -> PyResult<(u64, Vec<i64>, Option<Vec<i64>>)> {
    // SAFETY: that name is the producer's promise of a `DLManagedTensor`, which lives as long as the capsule.
    let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() };
    if (tensor.code, tensor.bits, tensor.lanes) != (UNSIGNED, 8, 1) {
        return Err(PyTypeError::new_err("pixels must be uint8"));
    }
    let read = |sizes: *const i64| {
        // SAFETY: an array that is there has an entry for each dimension.
        (!sizes.is_null()).then(|| unsafe { std::slice::from_raw_parts(sizes, tensor.dimensions as usize) }.to_vec())
    };
    Ok((tensor.data as u64 + tensor.byte_offset, read(tensor.shape).unwrap_or_default(), read(tensor.strides)))
}
