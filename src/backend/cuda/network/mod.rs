//! A plan on the device: its constants, its arena, and one graph for each batch-size bucket.

mod fusion;
mod graph;
mod groups;
mod pass;
#[cfg(test)]
mod tests;
mod winners;

pub(super) use self::graph::Graph;
use self::groups::Groups;
pub(crate) use self::pass::Pass;
pub(super) use self::winners::Winners;
use super::context::{Address, Context, Launch};
use super::fault::Result;
use super::kernels::products::tiles::least_blocks;
use crate::error::Error;
use crate::plan::{Arena, Plan, Value};

/// Values start on their own cache lines.
const ALIGNMENT: usize = 256;
/// Kernels index with 32-bit integers.
const MAX_BATCH_VALUES: usize = 1 << 30;

/// The name of the variant in which a pass's steps run one by one.
const APART: &str = "apart";

/// The batch size whose graph runs `batch` images. It pads by at most a fifth.
fn bucket_of(batch: usize, max_batch: usize) -> usize {
    batch.next_multiple_of((batch.next_power_of_two() / 8).max(1)).min(max_batch)
}

/// The images that a launch is for.
#[derive(Clone, Copy)]
pub(super) struct Images {
    pub first: usize,
    pub count: usize,
}

impl From<usize> for Images {
    fn from(batch: usize) -> Self {
        Self { first: 0, count: batch }
    }
}

pub(super) fn number_bytes(value: Value) -> usize {
    value.number_bytes(size_of::<half::f16>())
}

pub(super) struct Network {
    graphs: Vec<(usize, Graph)>,
    pub plan: Plan,
    pub passes: Vec<Pass>,
    pub winners: Winners,
    pub groups: Groups,
    least_blocks: usize,
    image_len: usize,
    arena: Arena,
    memory: Address,
    pub max_batch: usize,
    pub domain_rows: Address,
}

impl Network {
    /// `image_len` is the number of halves that one image has on the device.
    pub fn new(
        context: &mut Context,
        plan: Plan,
        fuses: bool,
        winners: Winners,
        image_len: usize,
        max_batch: usize,
    ) -> Result<Self> {
        let len_of = |value: Value| if value.is_image() { image_len } else { value.shape.len() };
        let largest = plan.steps.iter().map(|step| len_of(step.output)).fold(image_len, usize::max);
        if largest * max_batch > MAX_BATCH_VALUES {
            let most = MAX_BATCH_VALUES / largest;
            return Err(Error::InvalidInput(format!(
                "a batch of {max_batch} is more than this model's {most} on CUDA"
            ))
            .into());
        }
        context.max_batch = max_batch;
        let (passes, bytes_of) = (Pass::all(context, &plan, fuses)?, |value| len_of(value) * number_bytes(value));
        let groups = Groups::new(&plan, &passes, &context.gpu, bytes_of);
        let of_batch = |value| (max_batch * bytes_of(value)).next_multiple_of(ALIGNMENT);
        let arena = Arena::grouped(&plan, passes.iter().map(|pass| pass.steps.clone()), &groups.results, of_batch);
        let mut network = Self {
            graphs: Vec::new(),
            memory: context.reserve(arena.size())?,
            domain_rows: context.upload(&vec![0i32; max_batch])?,
            least_blocks: least_blocks(context.gpu.multiprocessors),
            winners,
            groups,
            image_len,
            passes,
            plan,
            arena,
            max_batch,
        };
        network.build_graphs(context).map(|()| network)
    }

    pub fn buckets(&self) -> Vec<usize> {
        (1..=self.max_batch).filter(|&batch| self.bucket(batch) == batch).collect()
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

    pub fn address(&self, value: Value) -> Address {
        self.memory + self.arena.offset(value) as Address
    }

    /// Forgets what earlier batches left in the arena.
    pub fn poison(&self, context: &Context) -> Result<()> {
        // SAFETY: that much was reserved there.
        unsafe { context.poison(self.memory, self.arena.size()) }
    }

    /// The key of a pass's winner.
    pub fn work(&self, pass: &Pass, batch: usize) -> String {
        format!("{}, batch {batch}", pass.work(&self.plan))
    }

    /// The key of the winning size of group.
    pub fn grouped_work(&self, batch: usize) -> String {
        let passes: String = self.passes[..self.groups.passes].iter().map(|pass| pass.work(&self.plan)).collect();
        format!("groups for {:016x}, batch {batch}", xxhash_rust::xxh3::xxh3_64(passes.as_bytes()))
    }

    /// Every way to run a pass, with its name. They all give the same bits, and the rule's choice is first.
    pub fn variants(&self, pass: &Pass, images: Images) -> Result<Vec<(&'static str, Launch)>> {
        let address_of = |value: Value| {
            let len = if value.is_image() { self.image_len } else { value.shape.len() };
            let has_own_place = value == self.plan.image || self.groups.results.contains(&value);
            self.address(value) + if has_own_place { (images.first * len * number_bytes(value)) as Address } else { 0 }
        };
        let domain_rows = self.domain_rows + (images.first * size_of::<i32>()) as Address;
        let launches = pass.launches(&self.plan, images.count, domain_rows, address_of)?;
        let mut variants: Vec<_> = launches.into_iter().map(|launch| (launch.kernel, launch)).collect();
        let apart = pass.apart.iter().map(|step| self.launch(step, images)).collect::<Result<Vec<_>>>()?;
        if let Some(apart) = apart.into_iter().reduce(Launch::followed_by) {
            let place = if variants[0].1.blocks() < self.least_blocks { 0 } else { variants.len() };
            variants.insert(place, (APART, apart));
        }
        Ok(variants)
    }

    pub fn launch(&self, pass: &Pass, images: Images) -> Result<Launch> {
        // A group may have any size, and only buckets are tuned.
        Ok(self.winners.pick(&self.work(pass, self.bucket(images.count)), self.variants(pass, images)?))
    }

    /// The launches of the passes that can run in groups, for groups of `size`.
    pub fn grouped_launches(&self, batch: usize, size: usize) -> Result<Vec<Launch>> {
        let groups = (0..batch).step_by(size).map(|first| Images { first, count: size.min(batch - first) });
        let of_group = |images| self.passes[..self.groups.passes].iter().map(move |pass| self.launch(pass, images));
        groups.flat_map(of_group).collect()
    }

    /// All that a bucket's graph runs.
    pub fn launches(&self, batch: usize) -> Result<Vec<Launch>> {
        let sizes = self.groups.sizes(batch).into_iter().map(|size| (size, size)).collect();
        let leading = self.grouped_launches(batch, self.winners.pick(&self.grouped_work(batch), sizes))?;
        let rest = self.passes[self.groups.passes..].iter().map(|pass| self.launch(pass, batch.into()));
        leading.into_iter().map(Ok).chain(rest).collect()
    }

    pub fn build_graphs(&mut self, context: &Context) -> Result<()> {
        context.synchronize()?;
        // SAFETY: the arena holds every value of the validated plan for `max_batch` images, as long as the context lives.
        let of_bucket = |batch| Ok((batch, unsafe { Graph::new(context, &self.launches(batch)?) }?));
        self.graphs = self.buckets().into_iter().map(of_bucket).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn replay(&self, context: &Context, batch: usize) -> Result<()> {
        self.graphs[self.graphs.partition_point(|&(bucket, _)| bucket < batch)].1.replay(context)
    }
}
