//! A plan on the device: its constants, its arena, and one captured graph for each batch-size bucket.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaFunction, CudaGraph};

use super::context::{Address, Bindings, Context, Kernel, Launch};
use super::driver::DriverResult;
use super::kernel;
use crate::error::{Error, Result};
use crate::plan::{Arena, Plan, Value};

/// Values start on their own cache lines.
const ALIGNMENT: usize = 256;
/// Kernels index with 32-bit integers.
const MAX_BATCH_VALUES: usize = 1 << 30;

/// The batch size whose graph runs `batch` images. It pads by at most a fifth.
fn bucket_of(batch: usize, max_batch: usize) -> usize {
    batch.next_multiple_of((batch.next_power_of_two() / 8).max(1)).min(max_batch)
}

struct Graph(CudaGraph);

// SAFETY: the driver lets any thread use a graph, one at a time. `Graph` is not `Sync`, and its owner binds the context
// before dropping it.
unsafe impl Send for Graph {}

pub(super) struct Network {
    graphs: Vec<(usize, Graph)>,
    pub plan: Plan,
    kernels: Vec<Arc<Kernel>>,
    arena: Arena,
    memory: Address,
    max_batch: usize,
    pub domain_rows: Address,
}

impl Network {
    /// `image_len` is the number of halves that one image has on the device.
    pub fn new(context: &mut Context, plan: Plan, image_len: usize, max_batch: usize) -> Result<Self> {
        let len_of = |value: Value| if value == plan.image { image_len } else { value.shape.len() };
        let largest = plan.steps.iter().map(|step| len_of(step.output)).fold(image_len, usize::max);
        if largest * max_batch > MAX_BATCH_VALUES {
            let most = MAX_BATCH_VALUES / largest;
            return Err(Error::InvalidInput(format!(
                "a batch of {max_batch} is more than this model's {most} on CUDA"
            )));
        }
        let bytes_of = |value: Value| max_batch * len_of(value) * if value.is_feature_map { 2 } else { 4 };
        let arena = Arena::new(&plan, |value| bytes_of(value).next_multiple_of(ALIGNMENT));
        let kernels =
            plan.new_steps().into_iter().map(|step| kernel::prepare(context, step)).collect::<Result<Vec<_>>>()?;
        let mut network = Self {
            graphs: Vec::new(),
            memory: context.reserve(arena.size())?,
            domain_rows: context.upload(&vec![0i32; max_batch])?,
            kernels: plan.share(kernels.into_iter()),
            plan,
            arena,
            max_batch,
        };
        context.synchronize()?;
        for bucket in (1..=max_batch).filter(|&batch| bucket_of(batch, max_batch) == batch) {
            network.graphs.push((bucket, network.capture(context, bucket)?));
        }
        Ok(network)
    }

    pub fn bucket(&self, batch: usize) -> usize {
        bucket_of(batch, self.max_batch)
    }

    pub fn image(&self) -> Address {
        self.address(self.plan.image)
    }

    /// Each output's place, and one image's length in it.
    pub fn outputs(&self) -> impl Iterator<Item = (Address, usize)> {
        self.plan.outputs.iter().map(|&output| (self.address(output), output.shape.len()))
    }

    fn address(&self, value: Value) -> Address {
        self.memory + self.arena.offset(value) as Address
    }

    fn launch(&self, context: &Context, step: usize, batch: usize) -> Result<(CudaFunction, Launch)> {
        let inputs: Vec<_> = self.plan.steps[step].inputs.iter().map(|&value| self.address(value)).collect();
        let output = self.address(self.plan.steps[step].output);
        let launch = self.kernels[step](&Bindings { batch, inputs: &inputs, output, domain_rows: self.domain_rows });
        Ok((context.function(launch.kernel)?, launch))
    }

    fn capture(&self, context: &Context, batch: usize) -> Result<Graph> {
        const TASK: &str = "capturing a graph";
        let launches =
            (0..self.kernels.len()).map(|step| self.launch(context, step, batch)).collect::<Result<Vec<_>>>()?;
        // Thread-local, because the host application may be using CUDA on other threads.
        context.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).during(TASK)?;
        // SAFETY: the arena holds every value of the validated plan for `max_batch` images.
        let enqueued = launches.iter().try_for_each(|(function, launch)| unsafe { context.enqueue(function, launch) });
        let graph = context.stream.end_capture(CUgraphInstantiate_flags(0)).during(TASK);
        enqueued?;
        let graph = graph?.ok_or_else(|| Error::Device("CUDA captured an empty graph".into()))?;
        graph.upload().during(TASK)?;
        Ok(Graph(graph))
    }

    pub fn replay(&self, batch: usize) -> Result<()> {
        let (_, Graph(graph)) = &self.graphs[self.graphs.partition_point(|&(bucket, _)| bucket < batch)];
        graph.launch().during("running the network")
    }

    pub fn time_step(&self, context: &Context, step: usize, batch: usize) -> Result<Duration> {
        const TASK: &str = "timing a step";
        let (function, launch) = self.launch(context, step, batch)?;
        let mark = || context.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).during(TASK);
        let start = mark()?;
        // SAFETY: as in `capture`; the engine keeps `batch` within `max_batch`.
        unsafe { context.enqueue(&function, &launch) }?;
        Ok(Duration::from_secs_f32(start.elapsed_ms(&mark()?).during(TASK)? / 1000.0))
    }
}

#[cfg(test)]
mod tests {
    use super::bucket_of;

    #[test]
    fn every_batch_has_a_captured_bucket_that_pads_little() {
        for max_batch in [1, 7, 33, 100, 1024] {
            for batch in 1..=max_batch {
                let bucket = bucket_of(batch, max_batch);
                assert!(batch <= bucket && bucket <= max_batch && 5 * (bucket - batch) <= bucket);
                assert_eq!(bucket_of(bucket, max_batch), bucket);
            }
        }
    }
}
