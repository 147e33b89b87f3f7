//! A plan as kernel launches. A pass runs one step or several neighbours.

use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::fusion::{self, Fused};
use crate::backend::cuda::context::{Address, Bindings, Context, Launch, Variants};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels;
use crate::plan::{Plan, Step, Value};

pub(crate) struct Pass {
    pub steps: Range<usize>,
    pub name: &'static str,
    /// A value that it writes only at even rows and columns, since nothing reads the rest.
    pub stored_at_even_pixels: Option<Value>,
    /// Its steps one by one, if it fuses several that give the same bits that way.
    pub apart: Vec<Self>,
    variants: Arc<Variants>,
}

impl Pass {
    /// Uploads the constants of a whole plan.
    pub fn all(context: &mut Context, plan: &Plan, fuses: bool) -> Result<Vec<Self>> {
        let (mut passes, mut by_owner) = (Vec::<Self>::new(), HashMap::<_, Arc<Variants>>::new());
        let mut alone = |context: &mut Context, index: usize| {
            let step = &plan.steps[index];
            let variants = match by_owner.entry(plan.owner_of_weights(index)) {
                Entry::Occupied(packed) => packed.get().clone(),
                Entry::Vacant(place) => place.insert(Arc::new(kernels::prepare(context, step)?)).clone(),
            };
            let (steps, name) = (index..index + 1, step.operator.name());
            Ok(Self { steps, name, stored_at_even_pixels: None, apart: Vec::new(), variants })
        };
        let mut first = 0;
        while first < plan.steps.len() {
            let fused = if fuses { fusion::starting_at(context, plan, first)? } else { None };
            let pass = if let Some(Fused { steps, name, variants, stored_at_even_pixels, is_exact }) = fused {
                let steps = first..first + steps;
                let apart = steps.clone().filter(|_| is_exact).map(|step| alone(context, step));
                let apart = apart.collect::<Result<_>>()?;
                Self { steps, name, stored_at_even_pixels, apart, variants: Arc::new(variants) }
            } else {
                alone(context, first)?
            };
            first = pass.steps.end;
            passes.push(pass);
        }
        Ok(passes)
    }

    /// All that its speed depends on, apart from the GPU and the batch.
    pub fn work(&self, plan: &Plan) -> String {
        let size = |Value { shape, levels, .. }| {
            format!(" {}x{}x{}{}", shape.height, shape.width, shape.channels, levels.map_or("", |_| " bytes"))
        };
        let sizes: String = plan.boundary(self.steps.clone()).map(size).collect();
        format!("{}{sizes}, {} weights", self.name, self.weights(plan))
    }

    pub fn weights(&self, plan: &Plan) -> usize {
        plan.steps[self.steps.clone()].iter().map(Step::weights).sum()
    }

    pub fn launches(
        &self,
        plan: &Plan,
        batch: usize,
        domain_rows: Address,
        address_of: impl Fn(Value) -> Address,
    ) -> Result<Vec<Launch>> {
        let steps = &plan.steps[self.steps.clone()];
        let inputs: Vec<Vec<_>> =
            steps.iter().map(|step| step.inputs.iter().copied().map(&address_of).collect()).collect();
        let bound = steps.iter().zip(&inputs).map(|(step, inputs)| Bindings {
            batch,
            inputs,
            output: address_of(step.output),
            domain_rows,
        });
        (self.variants)(&bound.collect::<Vec<_>>())
    }
}
