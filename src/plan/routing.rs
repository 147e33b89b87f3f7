//! Adds SANER's routing to a plan of the frozen network.

use super::{Operator, Plan, Router, Step, Value, route};
use crate::model::graph::Shape;

impl Plan {
    /// Routes on the frozen embedding, then repeats just the steps that an adapter changes, now with the routes as an
    /// input. The result is the final embedding, then the routes.
    pub fn routed(mut self, router: Router) -> Self {
        let (frozen, frozen_steps) = (self.outputs[0], self.steps.len());
        let routes = Value {
            index: frozen_steps + 1,
            shape: Shape::rows(1, route::FIELDS),
            is_feature_map: false,
            levels: None,
        };
        let operator = Operator::Route(router);
        self.steps.push(Step { node: "route".into(), operator, inputs: vec![frozen], output: routes, repeats: None });

        // For each value of the frozen pass, its counterpart in the adapted pass, where they differ.
        let mut adapted = vec![None; frozen_steps + 1];
        for index in 0..frozen_steps {
            let step = &self.steps[index];
            let has_adapters = matches!(&step.operator, Operator::Conv(conv) if conv.adapters.is_some());
            if has_adapters || step.inputs.iter().any(|input| adapted[input.index].is_some()) {
                let inputs = step.inputs.iter().map(|&input| adapted[input.index].unwrap_or(input));
                let inputs = inputs.chain(has_adapters.then_some(routes)).collect();
                let output = Value { index: self.steps.len() + 1, ..step.output };
                adapted[step.output.index] = Some(output);
                self.steps.push(Step { inputs, output, repeats: Some(index), ..step.clone() });
            }
        }
        self.outputs = vec![adapted[frozen.index].unwrap_or(frozen), routes];
        self
    }
}
