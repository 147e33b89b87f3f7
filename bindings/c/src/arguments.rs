//! C's pointers as Rust's references, with null as an error.
//!
//! Each unsafe function needs what the header asks of callers: a pointer is null, or valid for what its type says.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use reid_engine::{Error, Result};

use crate::status::guard;

pub fn refuse<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::InvalidInput(cause.into()))
}

pub fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.map_or_else(|| refuse(format!("`{name}` is NULL")), Ok)
}

fn check_array<T>(start: *const T, len: usize, name: &str) -> Result<()> {
    if start.is_null() || !start.is_aligned() || len > isize::MAX as usize / size_of::<T>() {
        return refuse(format!("`{name}` is NULL or misaligned, or cannot have {len} items"));
    }
    Ok(())
}

/// An empty array may be null.
pub unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise, and the check.
    check_array(start, len, name).map(|()| unsafe { std::slice::from_raw_parts(start, len) })
}

/// Room for results, which need not be initialised.
pub unsafe fn output<'a, T>(start: *mut T, len: usize, name: &str) -> Result<&'a mut [MaybeUninit<T>]> {
    if len == 0 {
        return Ok(&mut []);
    }
    // SAFETY: the caller's promise, and the check.
    check_array(start, len, name).map(|()| unsafe { std::slice::from_raw_parts_mut(start.cast(), len) })
}

/// Where a new handle goes. It is null until the call has worked.
pub unsafe fn handle_output<'a, T>(place: *mut *mut T, name: &str) -> Result<&'a mut *mut T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { output(place, 1, name) }?[0].write(std::ptr::null_mut()))
}

/// Frees a handle, which must have come from `Box::into_raw`.
pub unsafe fn free<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: the caller's promise.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}

pub unsafe fn path<'a>(text: *const c_char) -> Option<&'a Path> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).as_ref())
}

pub unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { path(text) };
    bytes.map(|bytes| bytes.to_str().map_or_else(|| refuse(format!("`{name}` is not UTF-8")), Ok)).transpose()
}
