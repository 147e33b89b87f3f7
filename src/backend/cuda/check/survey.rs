//! Runs every kernel and variant that a GPU can take, each by itself, against the CPU.

use std::collections::{BTreeMap, BTreeSet};

use super::steps::Held;
use super::{Rung, networks, outside_graphs};
use crate::backend::cuda::context::{Context, Launch};
use crate::backend::cuda::fault::{DriverResult, Fault, Result};
use crate::backend::cuda::guest::Visit;
use crate::backend::cuda::kernels::products::Cells;
use crate::backend::cuda::network::{Pass, number_bytes};
use crate::error::Error;
use crate::plan::{Operator, Plan, Value, route};

/// Each image of the batch takes another domain row.
const DOMAIN_ROWS: [usize; 3] = [2, 0, 1];
const BATCH: usize = DOMAIN_ROWS.len();

/// What [`check_kernels`] found for one build of the kernels.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct KernelReport {
    /// The build: `hopper`, `ampere` or `turing`.
    pub code_path: &'static str,
    /// The kernels that agreed with the CPU every time.
    pub passed: BTreeSet<&'static str>,
    /// The others, each with the first thing that was wrong.
    pub failed: BTreeMap<&'static str, String>,
    /// Why the rest could not be run, if the check ended early.
    pub error: Option<String>,
}

/// Runs every kernel and variant that GPU `ordinal` can take on small built-in networks, and compares each with the
/// CPU. There is a report for each build that an engine could step down to, newest first.
pub fn check_kernels(ordinal: usize) -> Result<Vec<KernelReport>, Error> {
    let (gpu, visit) = Visit::open(ordinal)?;
    let plans = networks::all();
    let check = |Rung { code_path, .. }| {
        let mut report = KernelReport { code_path: code_path.name(), ..KernelReport::default() };
        let outcome = Context::new(&gpu, &visit.cuda, code_path).and_then(|mut context| {
            // Persistent blocks then take several tiles.
            context.gpu.multiprocessors = 2;
            outside_graphs::check(&mut context, &mut report)?;
            plans.iter().try_for_each(|plan| check_plan(&mut context, plan, &mut report))
        });
        KernelReport { error: outcome.err().map(|fault| Error::from(fault).to_string()), ..report }
    };
    Ok(Rung::ladder(&gpu)?.into_iter().filter(|rung| rung.fuses).map(check).collect())
}

impl KernelReport {
    /// Whether every kernel ran, and was right.
    pub fn is_sound(&self) -> bool {
        self.failed.is_empty() && self.error.is_none()
    }

    /// Takes what was wrong with a launch, if anything, and returns whether it was right. A fault that ends CUDA is
    /// an error.
    pub(super) fn note(&mut self, context: &Context, launch: &Launch, outcome: Result<Option<String>>) -> Result<bool> {
        let problem = match outcome {
            Err(Fault::Driver(cause)) => Some(cause),
            other => other?,
        };
        let kernels = || launch.sequence().map(|launch| launch.kernel);
        // One that is known to fail explains the failure of those that run with it.
        if !kernels().any(|kernel| self.failed.contains_key(kernel)) {
            match &problem {
                Some(problem) => self.failed.extend(kernels().map(|kernel| (kernel, problem.clone()))),
                None => self.passed.extend(kernels()),
            }
            self.passed.retain(|kernel| !self.failed.contains_key(kernel));
        }
        context.stream.synchronize().during("checking the kernels").map(|()| problem.is_none())
    }
}

/// Every variant of every pass, on values that each have an allocation of their own.
pub(crate) fn check_plan(context: &mut Context, plan: &Plan, report: &mut KernelReport) -> Result<()> {
    let passes = Pass::all(context, plan, true)?;
    let domain_rows = context.upload(&DOMAIN_ROWS.map(|row| row as i32))?;
    let image_len = Cells::of_image(plan)?.len(plan.image.shape.height);
    let bytes_of = |value: Value| number_bytes(value) * if value.is_image() { image_len } else { value.shape.len() };
    let values = [plan.image].into_iter().chain(plan.steps.iter().map(|step| step.output));
    let addresses = values.map(|value| context.reserve(BATCH * bytes_of(value)));
    let addresses = addresses.collect::<Result<Vec<_>>>()?;
    let address_of = |value: Value| addresses[value.index];
    // SAFETY: each value has just been given room for a batch, and the launches are of this plan.
    let held = unsafe { Held::new(context, plan, BATCH, &address_of) }?;

    let mut random = fastrand::Rng::with_seed(0);
    for image in 0..BATCH {
        let pixels: Vec<_> = (0..plan.image.shape.len()).map(|_| f32::from(random.i8(..)) / 64.0).collect();
        held.write(plan.image, image, &pixels)?;
    }
    for pass in &passes {
        let expected = (0..BATCH).map(|image| held.expect(pass, image, DOMAIN_ROWS[image], false));
        let (expected, mut is_right) = (expected.collect::<Result<Vec<_>>>()?, true);
        let first_step = &plan.steps[pass.steps.start];
        for launch in pass.launches(plan, BATCH, domain_rows, address_of)? {
            let of_image = |image: usize| held.difference(&expected[image], image).transpose();
            let difference = held.run(pass, &launch).and_then(|()| (0..BATCH).find_map(of_image).transpose());
            let problem = difference.map(|how| how.map(|how| format!("in {}, {how}", first_step.node)));
            is_right = report.note(context, &launch, problem)?;
        }
        for (image, expected) in expected.iter().enumerate() {
            if let Operator::Route(_) = first_step.operator {
                // The steps after it then take both adapters in one batch.
                held.write(first_step.output, image, &[[route::FORGET, route::RETAIN][image % 2], 0.0])?;
            } else if !is_right {
                held.overwrite(expected, image)?;
            }
        }
    }
    Ok(())
}
