//! Memory for the operators: aligned floats, and an output that several tasks write at once.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;
use safetensors::Dtype;

use crate::container::Tensor;
use crate::error::{Error, Result};

/// Floats in a cache line.
pub(crate) const LINE: usize = 16;

/// Floats on pages of their own, so that no vector load straddles two lines.
pub(super) struct AlignedBuffer(MmapMut);

impl AlignedBuffer {
    /// Without the memory, it unwinds to [`unless_out_of_memory`].
    pub fn zeroed(len: usize) -> Self {
        let bytes = len * size_of::<f32>();
        let pages = MmapMut::map_anon(bytes).unwrap_or_else(|_| resume_unwind(Box::new(Shortage { bytes })));
        // Weights stream past once an image, and small pages would make that a stream of TLB misses. It is only a hint.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Self(pages)
    }

    /// A filter's values, for packing. They are as large as its packed weights, and a `Vec` that is refused aborts.
    pub fn values_of(tensor: &Tensor) -> Self {
        const STRETCH: usize = 4096;
        let mut values = Self::zeroed(tensor.len());
        if tensor.dtype == Dtype::F16 {
            // A file's tensors need not be aligned.
            for (values, bytes) in values.chunks_mut(STRETCH).zip(tensor.bytes().chunks(STRETCH * size_of::<f16>())) {
                bytemuck::pod_collect_to_vec::<u8, f16>(bytes).convert_to_f32_slice(values);
            }
        } else {
            values.0.copy_from_slice(tensor.bytes());
        }
        values
    }
}

struct Shortage {
    bytes: usize,
}

/// Makes an error of a buffer that any thread of `work` could not get. Scratch is taken deep inside tasks that return
/// nothing, and unwinding is how a team already ends early.
pub(super) fn unless_out_of_memory<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let shortage = payload.downcast::<Shortage>().unwrap_or_else(|panic| resume_unwind(panic));
        Error::Device(format!(
            "out of memory: the system refused {} MB more for the network; free some, or use fewer threads",
            shortage.bytes.div_ceil(1_000_000)
        ))
    })
}

/// Lends one of this thread's scratch buffers, which holds whatever its last user left.
pub(super) fn with_scratch(len: usize, work: impl FnOnce(&mut [f32])) {
    thread_local! {
        static IDLE: RefCell<Vec<AlignedBuffer>> = const { RefCell::new(Vec::new()) };
    }
    let reused = IDLE.with_borrow_mut(Vec::pop).filter(|scratch| scratch.len() >= len);
    let mut scratch = reused.unwrap_or_else(|| AlignedBuffer::zeroed(len));
    work(&mut scratch[..len]);
    IDLE.with_borrow_mut(|idle| idle.push(scratch));
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// Tasks write rectangles of one map that do not overlap, which slices cannot express.
pub(super) struct SharedOutput<'a>(*mut f32, PhantomData<&'a mut [f32]>);

// SAFETY: it only hands out raw pointers, and whoever writes through one vouches that no other task does.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub fn new(map: &'a mut [f32]) -> Self {
        Self(map.as_mut_ptr(), PhantomData)
    }

    pub fn at(&self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }
}
