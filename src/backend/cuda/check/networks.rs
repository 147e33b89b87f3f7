//! Small networks that between them launch every kernel of a graph.

use crate::container::Tensor;
use crate::model::Model;
use crate::model::builder::{Builder, Epilogue, Function, Map, RELU, square};
use crate::model::graph::{Adapter, MAX_RANK, SPATIAL_KERNEL, USUAL_HEAD_SIZE, Window};
use crate::model::schema::{Norm, Op, PoolKind, Split, Statistics};
use crate::plan::{Operator, Plan, Router};

pub(super) fn all() -> [Plan; 5] {
    let [light, mobile, stages] =
        [light_layers(), mobile_layers(), narrow_stages((64, 64))].map(|it| Plan::new(it.nodes()));
    [light, mobile, stages, integer_stages(), adapted_transformer()]
}

/// The start of a CFD ResNet-50, as far as its steps are fused.
pub(crate) fn narrow_stages(size: (usize, usize)) -> Model {
    let (mut net, image) = Builder::new(size, 0);
    let last = net.narrow_stages(&image);
    let pooled = net.pool(&last, PoolKind::Mean);
    net.finish(&pooled)
}

/// The same in 8 bits, and then each other operator that rounds its output.
pub(crate) fn integer_stages() -> Plan {
    let (mut net, image) = Builder::new((32, 32), 0);
    let x = net.narrow_stages(&image);
    let x = net.conv(&x, 64, Window::POINT, 1, RELU);
    let x = net.halve(&x);
    let tokens = net.conv(&x, 64, Window::THREE_BY_THREE, 1, Epilogue::default());
    let normalised = net.layer_norm(&tokens);
    let mixed = net.attention(&normalised, 1, USUAL_HEAD_SIZE);
    let x = net.linear(&mixed, 64, Epilogue { residual: Some(&tokens), activation: None });
    let x = net.linear(&x, 72, Epilogue { residual: None, activation: Some(Function::Gelu) });
    let x = net.linear(&x, 64, RELU);
    let x = net.linear(&x, 64, RELU);
    let pooled = net.pool(&x, PoolKind::Mean);
    let plan = Plan::new(net.finish(&pooled).nodes());
    plan.in_8_bits(&plan.guessed_ranges())
}

/// Everything that is not a large product. `gate` and `rescale` run alone before they run together.
fn light_layers() -> Model {
    let (mut net, image) = Builder::new((37, 31), 0);
    let large = net.conv(&image, 24, square(3, 1, 1), 1, RELU);
    let large = net.cfd(&large, false);
    let x = net.halve(&large);
    let x = net.cfd(&x, true);
    let x = net.gate(&x, 3, None);
    let x = net.conv(&x, 24, square(3, 2, 1), 24, RELU);
    let streams = [(); 2].map(|()| {
        let pointwise = net.conv(&x, 40, Window::POINT, 1, Epilogue::default());
        net.conv(&pointwise, 40, square(3, 1, 1), 40, RELU)
    });
    let first = net.gate(&streams[0], 5, None);
    let sum = net.gate(&streams[1], 5, Some(&first));
    let x = net.instance_norm(&sum, false);
    let mixed = net.non_local(&x, 16);
    let module = net.cfd(&x, false);
    let mut joined = net.gem(&module);
    for kind in [None, Some(PoolKind::Mean), Some(PoolKind::Max)] {
        let second = if let Some(kind) = kind { net.pool(&mixed, kind) } else { net.gem(&mixed) };
        joined = net.concat(&joined, &second);
    }
    net.finish(&joined)
}

/// Norms across channels, dilation, the rarer activations, and heads that are not of 64.
fn mobile_layers() -> Model {
    let (mut net, image) = Builder::new((14, 9), 0);
    let ending_in = |activation| Epilogue { residual: None, activation: Some(activation) };
    let normalised = net.instance_norm(&image, true);
    let x = net.conv(&normalised, 24, square(3, 2, 1), 1, ending_in(Function::HardSwish));
    let x = net.instance_norm(&x, true);
    let mut x = net.conv(&x, 24, Window { dilation: 2, ..square(3, 1, 2) }, 1, ending_in(Function::Silu));
    for head_size in [32, 80] {
        x = net.attention(&x, 1, head_size);
    }
    let pooled = net.pool(&x, PoolKind::Mean);
    net.finish(&pooled)
}

/// Each rank of adapter is on a layer whose inputs fill Hopper's stages, and on one whose inputs do not.
fn adapted_transformer() -> Plan {
    const CHANNELS: usize = 72;
    let (mut net, image) = Builder::new((28, 36), 0);
    let patches = net.conv(&image, CHANNELS, square(4, 4, 0), 1, Epilogue::default());
    let tokens = net.tokens(&patches, |_| None);
    let normalised = net.layer_norm(&tokens);
    let mixed = net.attention(&normalised, 1, USUAL_HEAD_SIZE);
    let x = net.linear(&mixed, CHANNELS, Epilogue { residual: Some(&tokens), activation: None });
    let hidden = net.linear(&x, 128, Epilogue { residual: None, activation: Some(Function::Gelu) });
    let x = net.linear(&hidden, CHANNELS, Epilogue { residual: Some(&x), activation: None });
    let class = net.reduce(Op::ClassToken {}, &x);
    let mut plan = Plan::new(net.finish(&class).nodes());

    let mut random = fastrand::Rng::with_seed(0);
    let mut matrix = |rows: usize, columns: usize| {
        let values: Vec<_> = (0..rows * columns).map(|_| f32::from(random.i8(..)) / 1024.0).collect();
        Tensor::from_values(&[rows, columns], &values)
    };
    let linears = plan.steps[1..].iter_mut().filter(|step| matches!(step.operator, Operator::Conv(_)));
    for (step, rank) in linears.zip([5, 8, 11, MAX_RANK]) {
        let [inputs, outputs] = [step.inputs[0], step.output].map(|value| value.shape.channels);
        if let Operator::Conv(conv) = &mut step.operator {
            let adapter = |scale| Adapter { down: matrix(rank, inputs), up: matrix(outputs, rank), scale };
            conv.adapters = Some([1.0, 2.0].map(adapter));
        }
    }
    plan.routed(Router { prototypes: matrix(70, CHANNELS).values().into(), trained: 40, threshold: 0.0 })
}

impl Builder {
    fn narrow_stages(&mut self, image: &Map) -> Map {
        let mut x = self.stem(image, 64);
        for (inner, stride) in [(64, 1), (128, 2)] {
            x = self.bottleneck(&x, inner, 4 * inner, stride);
            x = self.bottleneck(&x, inner, 4 * inner, 1);
            x = self.cfd(&x, false);
        }
        self.conv(&x, 256, Window::POINT, 1, RELU)
    }

    fn gem(&mut self, x: &Map) -> Map {
        let p = self.constant(&[1], 3.0);
        self.reduce(Op::Gem { p }, x)
    }

    fn instance_norm(&mut self, x: &Map, is_across_channels: bool) -> Map {
        let affine = self.affine(x.shape.channels, 1.0);
        self.node(Op::instance_norm(affine, 0.01, is_across_channels), x, x.shape)
    }

    /// Far from the identity, so that a fault in any part shows.
    fn cfd(&mut self, x: &Map, is_spatial: bool) -> Map {
        let channels = x.shape.channels;
        let per_instance = Statistics::Instance(self.affine(channels, 0.1));
        let per_domain = self.per_domain(channels, [2.0, 0.2, 0.0, 1.0].map(|centre| (centre, 0.3)));
        let [csbn, cin] = [per_domain, per_instance]
            .map(|statistics| Some(Norm { statistics, centre: None, gate: Some(self.affine(channels, 0.2)) }));
        let splits = [(); 2].map(|()| self.excitation(channels, channels / 8)).map(|[fc1, fc2]| Split {
            fc1,
            fc2,
            spatial: is_spatial.then(|| self.filter(&[1, 2, SPATIAL_KERNEL, SPATIAL_KERNEL])),
        });
        self.node(Op::Cfd { csbn, splits: splits.into(), cin }, x, x.shape)
    }
}
