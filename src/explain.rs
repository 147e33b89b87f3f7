//! Where in a crop a CFD module's features are strong: the activation maps of the CFD paper.
//!
//! ```
//! use reid_engine::explain::Explainer;
//! use reid_engine::internal::synthetic;
//! use reid_engine::{Crop, Image, PixelFormat};
//!
//! let (model, pixels) = (synthetic::narrow_model()?, synthetic::picture(0, 64, 128));
//! let mut explainer = Explainer::new(&model, Some(1))?;
//! let maps = explainer.maps(Crop::whole(Image::new(&pixels, 64, 128, PixelFormat::Rgb)?))?;
//! assert_eq!(maps.identity.len(), maps.height * maps.width);
//! # Ok::<(), reid_engine::Error>(())
//! ```

use crate::engine::{Device, EngineOptions, Executor};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::graph::{Affine, Cfd, Excitation, Gate, Op, Shape};
use crate::pixels::Crop;
use crate::plan::{Operator, Plan, Step, Value, table};

/// One crop's features at a module. Each map has a pixel's sum over the channels, row after row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ActivationMaps {
    /// The number of rows in each map.
    pub height: usize,
    /// The number of columns in each map.
    pub width: usize,
    /// What enters the module.
    pub input: Vec<f32>,
    /// What it passes on.
    pub identity: Vec<f32>,
    /// What its domain loss is taken on: all that the splits keep away from CIN.
    pub domain: Vec<f32>,
}

/// Runs a model as far as one of its CFD modules, on the CPU.
pub struct Explainer {
    executor: Executor,
    module: usize,
    shape: Shape,
}

impl Explainer {
    /// `module` counts the model's CFD modules from 1. With none, it is the last.
    pub fn new(model: &Model, module: Option<usize>) -> Result<Self> {
        let modules: Vec<_> = model
            .nodes()
            .iter()
            .filter_map(|node| if let Op::Cfd(cfd) = &node.op { Some((node, cfd)) } else { None })
            .collect();
        let (count, module) = (modules.len(), module.unwrap_or(modules.len()));
        let Some((node, cfd)) = module.checked_sub(1).and_then(|index| modules.get(index)) else {
            return Err(Error::InvalidInput(match count {
                0 => format!("the model, {}, has no CFD module to explain", model.architecture()),
                _ => format!("there is no CFD module {module}: the model has {count}, counted from 1"),
            }));
        };
        let plan = probe(&Plan::new(model.nodes()), &node.name, cfd);
        let executor = Executor::new(model, &plan, &EngineOptions::default().device(Device::Cpu))?;
        Ok(Self { executor, module, shape: node.shape })
    }

    /// Which module it explains, counted from 1.
    pub fn module(&self) -> usize {
        self.module
    }

    /// The maps of one crop, by the statistics of [its domain](Crop::in_domain).
    pub fn maps(&mut self, crop: Crop) -> Result<ActivationMaps> {
        let Shape { height, width, channels } = self.shape;
        let values = self.executor.run(&[crop])?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(Error::InvalidInput("the network overflowed on this image".into()));
        }
        let sums = |values: &[f32]| values.chunks(channels).map(|pixel| pixel.iter().sum()).collect::<Vec<f32>>();
        let [input, identity, calibrated, to_cin] =
            std::array::from_fn(|map| sums(&values[map * self.shape.len()..][..self.shape.len()]));
        let domain = calibrated.iter().zip(to_cin).map(|(all, to_cin)| all - to_cin).collect();
        Ok(ActivationMaps { height, width, input, identity, domain })
    }
}

impl std::fmt::Debug for Explainer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Explainer(module {} of {})", self.module, self.executor.model.architecture())
    }
}

/// The plan through one module, whose results are its input, its output, CSBN's output and CIN's input.
fn probe(whole: &Plan, node: &str, cfd: &Cfd) -> Plan {
    let is_of_module = |step: &Step| step.node == node;
    let first = whole.steps.iter().position(is_of_module).expect("a CFD module has steps");
    let last = whole.steps.iter().rposition(is_of_module).expect("a CFD module has steps");
    let (input, moments, output) = (whole.steps[first].inputs[0], whole.steps[first].output, whole.steps[last].output);

    let mut plan = whole.through(last);
    let mut push = |operator, inputs: &[Value], like: Value| {
        let output = Value { index: plan.steps.len() + 1, ..like };
        plan.steps.push(Step { operator, inputs: inputs.into(), output, ..whole.steps[last].clone() });
        output
    };
    let calibrated = push(Operator::Normalise, &[input, moments], output);
    let to_cin = if cfd.spatial_gates.is_empty() {
        // The folded form never writes it. CIN takes what the first mask passes and the second does not.
        let masks = cfd.splits.iter().take(1).cloned().chain(cfd.splits.get(1).map(complement));
        masks.fold(calibrated, |part, mask| {
            let shape = Shape::rows(table::LINE_ROWS, input.shape.channels);
            let lines = push(Operator::Gate(Gate::Excitation(mask)), &[part], Value { shape, ..moments });
            push(Operator::Rescale(None), &[part, lines], output)
        })
    } else {
        whole.steps[last].inputs[0]
    };
    plan.outputs = vec![input, output, calibrated, to_cin];
    plan
}

/// 1 - sigmoid(x) is sigmoid(-x).
fn complement(mask: &Excitation) -> Excitation {
    let [weight, bias] = [&mask.expand.weight, &mask.expand.bias].map(|values| values.iter().map(|x| -x).collect());
    Excitation { expand: Affine { weight, bias }, ..mask.clone() }
}
