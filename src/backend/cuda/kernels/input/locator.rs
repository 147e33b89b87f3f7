//! Finds the frames that the GPU can read where the caller has them: in its own memory, or in pinned memory.

use cudarc::driver::sys::{self, CUdevice_attribute, CUpointer_attribute, CUstream};
use cudarc::driver::{CudaEvent, result};

use crate::backend::cuda::context::{Address, Context};
use crate::backend::cuda::fault::{DriverResult, Result};
use crate::error::Error;
use crate::pixels::{Image, Memory, Plane};

/// Where an image is, with the addresses of its planes if the GPU can read them.
#[derive(Clone, Copy)]
pub(crate) enum Whereabouts {
    Host,
    Pinned([Address; 3]),
    Gpu([Address; 3]),
}

const TASK: &str = "waiting for a frame's stream";

pub(crate) struct Locator {
    /// A discrete GPU could fetch pinned memory too, but its upload overlaps the batch before.
    pub shares_host_memory: bool,
    written: CudaEvent,
}

impl Locator {
    pub fn new(context: &Context) -> Result<Self> {
        let cuda = context.stream.context();
        let integrated =
            cuda.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED).during("opening the GPU")?;
        Ok(Self { shares_host_memory: integrated != 0, written: cuda.new_event(None).during("making an event")? })
    }

    /// Finds an image's planes, and makes the compute stream wait for whatever is writing them.
    pub fn locate(&self, context: &Context, image: Image) -> Result<Whereabouts> {
        let mut addresses = [0; 3];
        for ((plane, size), found) in image.planes().zip(&mut addresses) {
            let address = match plane.memory {
                Memory::Host(_) => None,
                Memory::Pinned(_) => self.shares_host_memory.then(|| reachable(plane, size)).flatten(),
                Memory::Gpu { address, stream } => {
                    // A kernel's stray read would end CUDA for the whole host application.
                    let ordinal = context.gpu.ordinal;
                    let is_here = attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
                    let address =
                        reachable(plane, size).filter(|_| is_here == Some(ordinal as i32)).ok_or_else(|| {
                            Error::InvalidInput(format!(
                                "{image:?} at {address:#x} is not in the memory of GPU {ordinal}"
                            ))
                        })?;
                    // SAFETY: the event is ours, and `Plane::on_gpu`'s caller vouched for the stream.
                    unsafe { result::event::record(self.written.cu_event(), stream as CUstream) }.during(TASK)?;
                    context.stream.wait(&self.written).during(TASK)?;
                    Some(address)
                }
            };
            let Some(address) = address else { return Ok(Whereabouts::Host) };
            *found = address;
        }
        Ok(if image.is_on_gpu() { Whereabouts::Gpu(addresses) } else { Whereabouts::Pinned(addresses) })
    }
}

/// The address by which kernels know a plane, if they can reach both of its ends.
fn reachable(plane: Plane, size: (usize, usize)) -> Option<Address> {
    let mapped = |address| attribute::<Address>(CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address);
    let to_last = plane.span(size) as Address - 1;
    let (first, last) = (mapped(plane.address())?, mapped(plane.address().checked_add(to_last)?)?);
    (last.wrapping_sub(first) == to_last).then_some(first)
}

fn attribute<T: bytemuck::Pod>(which: CUpointer_attribute, address: Address) -> Option<T> {
    let mut value = 0u64;
    // SAFETY: the driver takes any address, and no attribute that is asked for is wider than `value`.
    unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, address) }.result().ok()?;
    Some(bytemuck::pod_read_unaligned(&value.to_ne_bytes()[..size_of::<T>()]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Job;
    use crate::backend::cuda::PinnedBuffer;
    use crate::backend::cuda::kernels::input::Resizer;
    use crate::backend::cuda::kernels::products::Cells;
    use crate::model::graph::{Shape, Window};
    use crate::pixels::{Crop, Layout, PixelFormat};

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn a_frame_is_uploaded_once_and_not_at_all_if_the_gpu_can_read_it() {
        const BYTES: usize = 200 * 100 * 3;
        let mut context = Context::open(0).unwrap();
        let (pinned, address) = (PinnedBuffer::new(0, BYTES).unwrap(), context.reserve(BYTES).unwrap());
        context.synchronize().unwrap();
        let (input, locator) =
            (crate::internal::synthetic::narrow_model().unwrap().input().clone(), Locator::new(&context).unwrap());
        let shape = Shape { height: input.height, width: input.width, channels: 3 };
        let resizer = Resizer::new(input, Cells::new(shape, Window::THREE_BY_THREE));
        let copies = |plane| {
            let image = Image::from_planes(&[plane], 200, 100, Layout::Packed(PixelFormat::Rgb)).unwrap();
            let (jobs, mut buffer) =
                ([Job { crop: Crop::whole(image), domain_row: 0 }; 30], vec![0; resizer.capacity(30)]);
            resizer.stage(&jobs, &mut buffer, 0, |image| locator.locate(&context, image)).unwrap().bytes / BYTES
        };
        let is_integrated = [(8, 7), (11, 0), (12, 1)].contains(&context.gpu.capability);
        assert_eq!(copies(Plane::new(&pinned, 600)), 1);
        assert_eq!(copies(Plane::pinned(&pinned, 600)), usize::from(!is_integrated));
        // SAFETY: the context owns the memory, and no kernel runs.
        assert_eq!(copies(unsafe { Plane::on_gpu(address, 600, 0) }), 0);
    }
}
