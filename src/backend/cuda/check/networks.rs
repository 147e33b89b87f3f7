//! Small networks that between them launch every kernel of a graph.

use serde_json::{Value, json};

use crate::container::Tensor;
use crate::model::Model;
use crate::model::builder::{Builder, Epilogue, Map, RELU, square};
use crate::model::graph::{Adapter, MAX_RANK, SPATIAL_KERNEL, Shape, USUAL_HEAD_SIZE, Window};
use crate::plan::{Operator, Plan, Router};
use crate::synthetic::DOMAINS;

pub(super) fn all() -> [Plan; 4] {
    let [light, mobile, stages] =
        [light_layers(), mobile_layers(), narrow_stages((64, 64))].map(|it| Plan::new(it.nodes()));
    [light, mobile, stages, adapted_transformer()]
}

/// The start of a CFD ResNet-50, as far as its steps are fused.
pub(crate) fn narrow_stages(size: (usize, usize)) -> Model {
    let (mut net, image) = Builder::new(size, 0);
    let stem = net.conv(&image, 64, square(7, 2, 3), 1, RELU);
    let mut x = net.max_pool(&stem);
    for (inner, stride) in [(64, 1), (128, 2)] {
        for stride in [Some(stride), None] {
            let reduced = net.conv(&x, inner, Window::POINT, 1, RELU);
            let mixed = net.conv(&reduced, inner, square(3, stride.unwrap_or(1), 1), 1, RELU);
            let projected = stride.map(|stride| net.conv(&x, 4 * inner, square(1, stride, 0), 1, Epilogue::default()));
            let residual = Some(projected.as_ref().unwrap_or(&x));
            x = net.conv(&mixed, 4 * inner, Window::POINT, 1, Epilogue { residual, ..RELU });
        }
        x = net.cfd(&x, false);
    }
    let last = net.conv(&x, 256, Window::POINT, 1, RELU);
    let pooled = net.pool(&last, "mean");
    net.finish(&pooled)
}

/// Everything that is not a large product. `gate` and `rescale` run alone before they run together.
fn light_layers() -> Model {
    let (mut net, image) = Builder::new((37, 31), 0);
    let large = net.conv(&image, 24, square(3, 1, 1), 1, RELU);
    let large = net.cfd(&large, false);
    let x = net.max_pool(&large);
    let x = net.cfd(&x, true);
    let x = net.gate(&x, None);
    let x = net.conv(&x, 24, square(3, 2, 1), 24, RELU);
    let streams = [(); 2].map(|()| {
        let pointwise = net.conv(&x, 40, Window::POINT, 1, Epilogue::default());
        net.conv(&pointwise, 40, square(3, 1, 1), 40, RELU)
    });
    let first = net.gate(&streams[0], None);
    let sum = net.gate(&streams[1], Some(&first));
    let x = net.norm("instance_norm", &sum);
    let thirds = net.conv(&x, 48, Window::POINT, 1, Epilogue::default());
    let mixed = net.node("non_local", &thirds, Shape { channels: 16, ..x.shape }, json!({}));
    let module = net.cfd(&x, false);
    let mut joined = net.pool(&module, "gem");
    for kind in ["gem", "mean", "max"] {
        let (second, shape) = (net.pool(&mixed, kind).name, Shape::rows(1, joined.shape.channels + 16));
        joined = net.node("concat", &joined, shape, json!({"second": second}));
    }
    net.finish(&joined)
}

/// Norms across channels, dilation, the rarer activations, and heads that are not of 64.
fn mobile_layers() -> Model {
    let (mut net, image) = Builder::new((14, 9), 0);
    let ending_in = |activation| Epilogue { residual: None, activation: Some(activation) };
    let normalised = net.norm_across_channels(&image);
    let x = net.conv(&normalised, 24, square(3, 2, 1), 1, ending_in("hard_swish"));
    let x = net.norm_across_channels(&x);
    let mut x = net.conv(&x, 24, Window { dilation: 2, ..square(3, 1, 2) }, 1, ending_in("silu"));
    for head_size in [32, 80] {
        let parts = net.linear(&x, 3 * head_size, Epilogue::default());
        x = net.node(
            "attention",
            &parts,
            Shape { channels: head_size, ..x.shape },
            json!({"heads": 1, "head_size": head_size}),
        );
    }
    let pooled = net.pool(&x, "mean");
    net.finish(&pooled)
}

/// Each rank of adapter is on a layer whose inputs fill Hopper's stages, and on one whose inputs do not.
fn adapted_transformer() -> Plan {
    const CHANNELS: usize = 72;
    let (mut net, image) = Builder::new((28, 36), 0);
    let patches = net.conv(&image, CHANNELS, square(4, 4, 0), 1, Epilogue::default());
    let shape = Shape::rows(1 + patches.shape.pixels(), CHANNELS);
    let (class_token, positions) = (net.tensor(&[CHANNELS], 0.0, 1.0), net.tensor(&[shape.height, CHANNELS], 0.0, 0.3));
    let tokens = net.node("tokens", &patches, shape, json!({"class_token": class_token, "positions": positions}));
    let normalised = net.norm("layer_norm", &tokens);
    let parts = net.linear(&normalised, 3 * USUAL_HEAD_SIZE, Epilogue::default());
    let mixed = net.node("attention", &parts, Shape { channels: USUAL_HEAD_SIZE, ..shape }, json!({"heads": 1}));
    let x = net.linear(&mixed, CHANNELS, Epilogue { residual: Some(&tokens), activation: None });
    let hidden = net.linear(&x, 128, Epilogue { residual: None, activation: Some("gelu") });
    let x = net.linear(&hidden, CHANNELS, Epilogue { residual: Some(&x), activation: None });
    let class = net.node("class_token", &x, Shape::rows(1, CHANNELS), json!({}));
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
    fn max_pool(&mut self, x: &Map) -> Map {
        let shape = Shape { height: x.shape.height.div_ceil(2), width: x.shape.width.div_ceil(2), ..x.shape };
        self.node("max_pool", x, shape, json!({"kernel": 3, "stride": 2, "padding": 1}))
    }

    fn pool(&mut self, x: &Map, kind: &str) -> Map {
        let (op, fields) = match kind {
            "gem" => (kind, json!({"p": self.constant(&[1], 3.0)})),
            _ => ("global_pool", json!({"kind": kind})),
        };
        self.node(op, x, Shape::rows(1, x.shape.channels), fields)
    }

    fn norm(&mut self, op: &str, x: &Map) -> Map {
        let mut fields = self.affine(x.shape.channels, 1.0);
        fields["epsilon"] = 0.01.into();
        self.node(op, x, x.shape, fields)
    }

    fn norm_across_channels(&mut self, x: &Map) -> Map {
        let mut fields = self.affine(x.shape.channels, 1.0);
        (fields["epsilon"], fields["across_channels"]) = (0.01.into(), true.into());
        self.node("instance_norm", x, x.shape, fields)
    }

    fn excitation(&mut self, channels: usize) -> Value {
        json!({"fc1": self.filter(&[channels / 8, channels]), "fc2": self.filter(&[channels, channels / 8])})
    }

    fn gate(&mut self, x: &Map, residual: Option<&Map>) -> Map {
        let fields = self.excitation(x.shape.channels);
        self.node_with("gate", x, x.shape, fields, Epilogue { residual, activation: None })
    }

    fn cfd(&mut self, x: &Map, is_spatial: bool) -> Map {
        let (channels, rows) = (x.shape.channels, [DOMAINS.len(), x.shape.channels]);
        let (mut per_domain, mut per_instance) = (json!({"kind": "domain"}), self.affine(channels, 0.1));
        for (name, centre) in [("weight", 2.0), ("bias", 0.2), ("mean", 0.0), ("variance", 1.0)] {
            per_domain[name] = self.tensor(&rows, centre, 0.3).into();
        }
        per_instance["kind"] = "instance".into();
        let [csbn, cin] =
            [per_domain, per_instance].map(|it| json!({"statistics": it, "gate": self.affine(channels, 0.2)}));
        let mut splits = [(); 2].map(|()| self.excitation(channels));
        for split in splits.iter_mut().filter(|_| is_spatial) {
            split["spatial"] = self.filter(&[1, 2, SPATIAL_KERNEL, SPATIAL_KERNEL]);
        }
        self.node("cfd", x, x.shape, json!({"csbn": csbn, "splits": splits, "cin": cin}))
    }
}
