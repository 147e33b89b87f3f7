//! The CPU back end, with channels last. Its memory is floats, each of which may hold four bytes of an 8-bit map.
//!
//! Operators work on one image, which keeps its maps in cache, and split into tasks. Images of a batch are tasks too,
//! so a lone image and a full batch both keep every thread busy. No sum's order depends on the number of threads.

mod activation;
mod attention;
mod buffer;
mod cache;
mod cfd;
mod class_attention;
mod concat;
mod conv;
mod depthwise;
mod direct;
mod direct_tile;
mod gemm;
mod grid;
mod head;
mod input;
mod integer;
mod isa;
mod lora;
mod math;
mod max_pool;
mod measure;
mod non_local;
mod operator;
mod peak;
mod rescale;
mod rewrite;
mod spatial_mask;
mod statistics;
mod subnormals;
mod team;
mod tokens;
mod vector;
mod winograd;
mod winograd_product;
mod winograd_transform;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

pub(crate) use self::buffer::LINE;
use self::buffer::{AlignedBuffer, unless_out_of_memory};
pub(crate) use self::isa::{Isa, Kernel};
pub(super) use self::operator::{CpuOperator, float_speed};
#[cfg(test)]
pub(super) use self::team::with_whole_team;
pub(crate) use self::vector::{Vector, prefetch};
use super::{Backend, Job, SLOTS};
use crate::error::{Error, Result};
use crate::model::InputSpec;
use crate::plan::{Arena, Plan, Value};

pub(crate) struct CpuBackend {
    pool: ThreadPool,
    network: Network,
    /// Arenas that no image is using. There are never more than images have been under way at once.
    idle_memory: Mutex<Vec<AlignedBuffer>>,
    results: [Vec<f32>; SLOTS],
}

struct Network {
    isa: Isa,
    plan: Plan,
    input: InputSpec,
    arena: Arena,
    groups: Vec<Range<usize>>,
    /// By [`operator_key`].
    operators: BTreeMap<(usize, usize), CpuOperator>,
}

/// Groups that repeat the same steps share an operator, and so its weights.
fn operator_key(plan: &Plan, group: &Range<usize>) -> (usize, usize) {
    (plan.owner_of_weights(group.start), group.len())
}

/// How many floats one image's share of a value takes.
fn words_of(value: Value) -> usize {
    value.shape.len() * value.number_bytes(size_of::<f32>()) / size_of::<f32>()
}

impl CpuBackend {
    pub fn new(plan: Plan, input: &InputSpec, threads: usize, isa: Isa) -> Result<Self> {
        let pool =
            ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("reid-cpu-{index}")).build();
        let pool = pool.map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?;
        let groups = operator::groups_of(&plan);
        let owners: BTreeMap<_, _> =
            groups.iter().rev().map(|group| (operator_key(&plan, group), &plan.steps[group.clone()])).collect();
        let pack = || owners.into_par_iter().map(|(key, steps)| (key, CpuOperator::for_group(steps, isa))).collect();
        let operators = unless_out_of_memory(|| pool.install(pack))?;
        let arena = Arena::grouped(&plan, groups.iter().cloned(), &[], |value| words_of(value).next_multiple_of(LINE));
        let network = Network { isa, plan, input: input.clone(), arena, groups, operators };
        Ok(Self { pool, network, idle_memory: Mutex::default(), results: Default::default() })
    }

    /// Does `work` for each image, with an arena. One lane for each thread draws images from a queue, which bounds the
    /// arenas in use.
    fn for_each_image<T>(
        &self,
        images: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T, &mut [f32]) + Sync,
    ) -> Result<()> {
        let lanes = images.len().min(self.pool.current_num_threads());
        let queue = Mutex::new(images);
        let next = || queue.lock().ok()?.next();
        let idle = || self.idle_memory.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let lead = || {
            let reused = idle().pop();
            let mut memory = reused.unwrap_or_else(|| AlignedBuffer::zeroed(self.network.arena.size()));
            while let Some(image) = next() {
                work(image, &mut memory);
            }
            idle().push(memory);
        };
        unless_out_of_memory(|| team::run_lanes(&self.pool, lanes, lead))
    }
}

impl Backend for CpuBackend {
    fn submit(&mut self, slot: usize, jobs: &[Job]) -> Result<()> {
        let width = self.network.plan.result_len();
        let mut results = std::mem::take(&mut self.results[slot]);
        results.resize(jobs.len() * width, 0.0);
        self.for_each_image(jobs.iter().zip(results.chunks_mut(width)), |(job, result), memory| {
            self.network.run(job, memory, result)
        })?;
        self.results[slot] = results;
        Ok(())
    }

    fn collect(&mut self, slot: usize, output: &mut [f32]) -> Result<()> {
        output.copy_from_slice(&self.results[slot]);
        Ok(())
    }
}

impl Network {
    fn place(&self, value: Value) -> Range<usize> {
        self.arena.offset(value)..self.arena.offset(value) + words_of(value)
    }

    fn run(&self, job: &Job, memory: &mut [f32], result: &mut [f32]) {
        input::fill(self.isa, &self.input, &job.crop, &mut memory[self.place(self.plan.image)]);
        for group in &self.groups {
            self.run_group(group, memory, job.domain_row);
        }
        let values = self.plan.outputs.iter().flat_map(|&output| &memory[self.place(output)]);
        result.iter_mut().zip(values).for_each(|(result, &value)| *result = value);
    }

    fn run_group(&self, group: &Range<usize>, memory: &mut [f32], domain_row: usize) {
        let written = self.place(self.plan.steps[group.end - 1].output);
        let (before, rest) = memory.split_at_mut(written.start);
        let (output, after) = rest.split_at_mut(written.len());
        let read = |&value: &Value| match self.place(value) {
            place if place.start < written.start => &before[place],
            place => &after[place.start - written.end..place.end - written.end],
        };
        self.operators[&operator_key(&self.plan, group)].run(
            &self.plan.steps[group.start].inputs.iter().map(read).collect::<Vec<_>>(),
            output,
            domain_row,
        );
    }
}
