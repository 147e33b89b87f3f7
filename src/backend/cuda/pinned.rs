//! Page-locked memory for a caller's frames.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use super::driver::{self, DriverResult};
use crate::error::Result;

/// Page-locked bytes to decode frames into. Given to [`Plane::pinned`](crate::Plane::pinned), a Jetson reads them in
/// place.
pub struct PinnedBuffer {
    bytes: NonNull<[u8]>,
    context: Arc<CudaContext>,
}

// SAFETY: it owns plain bytes, and binds the context before freeing them.
unsafe impl Send for PinnedBuffer {}
// SAFETY: a shared reference only reads them.
unsafe impl Sync for PinnedBuffer {}

impl PinnedBuffer {
    /// `len` zeros that GPU `ordinal` can reach.
    pub fn new(ordinal: usize, len: usize) -> Result<Self> {
        let (_, context) = driver::open(ordinal)?;
        // SAFETY: opening bound the context. The memory is filled before it is read.
        let start = unsafe { result::malloc_host(len.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP) };
        let start = start.during("allocating pinned memory")?.cast::<u8>();
        // SAFETY: the driver has just given `len` bytes there, so it is not null.
        let bytes = unsafe {
            start.write_bytes(0, len);
            NonNull::slice_from_raw_parts(NonNull::new_unchecked(start), len)
        };
        Ok(Self { bytes, context })
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it owns the bytes.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: it owns the bytes.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it, and nothing borrows it any more.
        let _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_host(self.bytes.as_ptr().cast()) });
    }
}

impl std::fmt::Debug for PinnedBuffer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "PinnedBuffer({} bytes)", self.len())
    }
}
