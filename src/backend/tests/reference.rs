//! The truth for each operator: plain loops in f64, over one image.

use crate::model::graph::{Activation, Excitation, Gate, InstanceNorm, Norm, Pooling, Shape, Statistics, Window};
use crate::plan::{Conv, Operator, RoundedConv, Step, route, table};

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn ramp(x: f64) -> f64 {
    (x + 3.0).clamp(0.0, 6.0) / 6.0
}

fn activated(activation: Option<&Activation>, channel: usize, x: f64) -> f64 {
    match activation {
        None => x,
        Some(Activation::Relu) => x.max(0.0),
        Some(Activation::Relu6) => x.clamp(0.0, 6.0),
        Some(Activation::Leaky(slopes)) => x.max(0.0) + f64::from(slopes[channel]) * x.min(0.0),
        Some(&Activation::Elu { alpha }) => x.max(0.0) + f64::from(alpha) * x.min(0.0).exp_m1(),
        Some(Activation::Gelu) => x * normal_share_below(x),
        Some(&Activation::Swish { linear, cubic }) => x * sigmoid(f64::from(linear) * x + f64::from(cubic) * x.powi(3)),
        Some(Activation::HardSwish) => x * ramp(x),
    }
}

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// (ky, kx, index of the input pixel) for the taps of one output pixel that lie inside the input.
fn taps(window: Window, from: Shape, to: Shape, pixel: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    (0..window.height).flat_map(move |ky| (0..window.width).map(move |kx| (ky, kx))).filter_map(move |(ky, kx)| {
        let Window { stride, padding, dilation, .. } = window;
        let y = (pixel / to.width * stride + ky * dilation).checked_sub(padding.top()).filter(|&y| y < from.height)?;
        let x = (pixel % to.width * stride + kx * dilation).checked_sub(padding.left()).filter(|&x| x < from.width)?;
        Some((ky, kx, y * from.width + x))
    })
}

fn mean_and_variance(values: &[f64]) -> (f64, f64) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / values.len() as f64)
}

/// Coefficients for `norm` applied to factor * x, where x has these moments.
fn coefficients(norm: &Norm, domain_row: usize, c: usize, (mean, variance): (f64, f64), factor: f64) -> [f64; 4] {
    let (mean, variance) = (factor * mean, factor * factor * variance);
    let affine = match &norm.statistics {
        Statistics::Domain(rows) => &rows[domain_row],
        Statistics::Instance(affine) | Statistics::Folded(affine) => affine,
    };
    let is_instance = matches!(norm.statistics, Statistics::Instance(_));
    let centred = |x: f64| factor * x + f64::from(norm.centre[c]) * mean;
    let standard = |x: f64| if is_instance { (centred(x) - mean) / (variance + 1e-5).sqrt() } else { centred(x) };
    let value = |x| f64::from(affine.weight[c]) * standard(x) + f64::from(affine.bias[c]);
    let logit = |x| f64::from(norm.gate.weight[c]) * centred(x) + f64::from(norm.gate.bias[c]);
    [value(1.0) - value(0.0), value(0.0), logit(1.0) - logit(0.0), logit(0.0)]
}

fn gated([scale, shift, gate_scale, gate_shift]: [f64; 4], x: f64) -> f64 {
    (scale * x + shift) * sigmoid(gate_scale * x + gate_shift)
}

fn excite(Excitation { squeeze, expand, activation, is_hard }: &Excitation, means: &[f64]) -> Vec<f64> {
    let (channels, units) = (means.len(), 0..squeeze.bias.len());
    let unit = |u: usize| {
        let sum: f64 = (0..channels).map(|c| f64::from(squeeze.weight[u * channels + c]) * means[c]).sum();
        activated(Some(activation), u, sum + f64::from(squeeze.bias[u]))
    };
    let hidden: Vec<_> = units.clone().map(unit).collect();
    let logit = |c: usize| units.clone().map(|u| f64::from(expand.weight[u * channels + c]) * hidden[u]).sum::<f64>();
    (0..channels).map(|c| logit(c) + f64::from(expand.bias[c])).map(if *is_hard { ramp } else { sigmoid }).collect()
}

fn open(gate: &Gate, means: &[f64]) -> Vec<f64> {
    match gate {
        Gate::Excitation(excitation) => excite(excitation, means),
        Gate::Context { affine, epsilon, groups } => {
            let width = means.len() / groups;
            let logit = |c: usize| {
                let (mean, variance) = mean_and_variance(&means[c / width * width..][..width]);
                let standard = (means[c] - mean) / (variance + f64::from(*epsilon)).sqrt();
                standard * f64::from(affine.weight[c]) + f64::from(affine.bias[c])
            };
            (0..means.len()).map(logit).map(sigmoid).collect()
        }
    }
}

/// Each channel's scale and shift.
fn standardising_lines(norm: &InstanceNorm, x: &[f64], channels: usize) -> Vec<Vec<f64>> {
    let of_all = mean_and_variance(x);
    let of_channel = |c: usize| {
        let Some(&weight) = norm.affine.weight.get(c) else { return vec![1.0, 0.0] };
        let own = mean_and_variance(&x[c..].iter().step_by(channels).copied().collect::<Vec<_>>());
        let (mean, variance) = if norm.is_across_channels { of_all } else { own };
        let scale = f64::from(weight) / (variance + f64::from(norm.epsilon)).sqrt();
        vec![scale, f64::from(norm.affine.bias[c]) - scale * mean]
    };
    (0..channels).map(of_channel).collect()
}

fn convolve(conv: &Conv, step: &Step, inputs: &[Vec<f64>]) -> Vec<f64> {
    let to = step.output.shape;
    let (extra, all): (_, Vec<_>) = (conv.extra_inputs(), inputs.iter().collect());
    let mut sums = extra.residual(&all).cloned().unwrap_or(vec![0.0; to.len()]);
    if let Some((adapters, routes)) = conv.adapters.as_ref().zip(extra.routes(&all)) {
        let adapter = &adapters[usize::from(routes[0] == f64::from(route::FORGET))];
        let (down, up) = (wide(&adapter.down.values()), wide(&adapter.up.values()));
        for (sums, token) in sums.chunks_mut(to.channels).zip(inputs[0].chunks(step.inputs[0].shape.channels)) {
            let narrow: Vec<_> = down.chunks(token.len()).map(|row| dot(row, token)).collect();
            sums.iter_mut()
                .zip(up.chunks(narrow.len()))
                .for_each(|(sum, row)| *sum += f64::from(adapter.scale) * dot(row, &narrow));
        }
    }
    for ((filter, input), value) in conv.filters.iter().zip(inputs).zip(&step.inputs) {
        let (weights, window, from) = (wide(&filter.weight.values()), filter.window, value.shape);
        for (i, sum) in sums.iter_mut().enumerate() {
            for (ky, kx, pixel) in taps(window, from, to, i / to.channels) {
                let (output, width) = (i % to.channels, from.channels / filter.groups);
                for c in 0..width {
                    let weight = weights[((output * width + c) * window.height + ky) * window.width + kx];
                    *sum += weight * input[pixel * from.channels + output / (to.channels / filter.groups) * width + c];
                }
            }
        }
    }
    let biased = sums.iter().zip(conv.bias.iter().cycle()).map(|(sum, &bias)| sum + f64::from(bias));
    biased.enumerate().map(|(i, x)| activated(conv.activation.as_ref(), i % to.channels, x)).collect()
}

/// Sums of bytes, which then become values by the same two roundings to fp32 as on the back ends.
fn convolve_integers(conv: &Conv, step: &Step, inputs: &[Vec<f64>]) -> Vec<f64> {
    let (to, rounded) = (step.output.shape, RoundedConv::new(conv, &step.inputs));
    let rows: Vec<_> = rounded.rows().collect();
    let steps_from_zero = |input: usize, i: usize| match step.inputs[input].levels {
        Some(levels) => ((inputs[input][i] / f64::from(levels.step)).round(), levels.step, levels.zero),
        None => (inputs[input][i], 1.0, 0),
    };
    let of_place = |i: usize| {
        let (channel, mut sum, mut first) = (i % to.channels, 0i64, 0);
        for (input, filter) in conv.filters.iter().enumerate() {
            let from = step.inputs[input].shape;
            for (ky, kx, pixel) in taps(filter.window, from, to, i / to.channels) {
                for c in 0..from.channels {
                    let (steps, _, zero) = steps_from_zero(input, pixel * from.channels + c);
                    let weight = rows[channel][first + (ky * filter.window.width + kx) * from.channels + c];
                    sum += (steps as i64 + i64::from(zero)) * i64::from(weight);
                }
            }
            first += filter.window.taps() * from.channels;
        }
        let mut value = (sum as f32).mul_add(rounded.scales[channel], rounded.shifts[channel]);
        if conv.has_residual {
            let (steps, size, _) = steps_from_zero(conv.filters.len(), i);
            value = (steps as f32).mul_add(size, value);
        }
        activated(conv.activation.as_ref(), channel, value.into())
    };
    (0..to.len()).map(of_place).collect()
}

/// The normal distribution's integral, by the midpoint rule.
fn normal_share_below(x: f64) -> f64 {
    let step = x.clamp(-8.0, 8.0) / 200.0;
    let density = |i: i32| (-0.5 * (step * (f64::from(i) + 0.5)).powi(2)).exp() / std::f64::consts::TAU.sqrt();
    0.5 + step * (0..200).map(density).sum::<f64>()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn attend(x: &[f64], channels: usize, size: usize) -> Vec<f64> {
    let tokens: Vec<_> = x.chunks(3 * channels).collect();
    let mut output = Vec::new();
    for (query, head) in tokens.iter().flat_map(|token| (0..channels).step_by(size).map(move |head| (token, head))) {
        let weights: Vec<_> = tokens
            .iter()
            .map(|key| (dot(&query[head..][..size], &key[channels + head..]) / (size as f64).sqrt()).exp())
            .collect();
        let mixed = |c: usize| {
            tokens.iter().zip(&weights).map(|(value, weight)| weight * value[2 * channels + head + c]).sum::<f64>()
        };
        let total: f64 = weights.iter().sum();
        output.extend((0..size).map(|c| mixed(c) / total));
    }
    output
}

pub fn run(step: &Step, inputs: &[&[f32]], domain_row: usize) -> Vec<f64> {
    let values = unrounded(step, inputs, domain_row);
    let Some(levels) = step.output.levels else { return values };
    let (zero, inverse) = (f64::from(levels.zero), f64::from(levels.step.recip()));
    let level = |value: f64| (value * inverse + zero).round_ties_even().clamp(0.0, 255.0) as u8;
    wide(&levels.values(&values.into_iter().map(level).collect::<Vec<_>>()))
}

fn unrounded(step: &Step, inputs: &[&[f32]], domain_row: usize) -> Vec<f64> {
    let inputs: Vec<_> = inputs.iter().map(|input| wide(input)).collect();
    let (x, from, to) = (&inputs[0], step.inputs[0].shape, step.output.shape);
    let channels = from.channels;
    let column = |input: usize, c: usize| inputs[input][c..].iter().step_by(channels).copied().collect::<Vec<_>>();
    let norm_from = |input: usize, i: usize| std::array::from_fn(|row| inputs[input][row * channels + i % channels]);
    let each = |value: &dyn Fn(usize) -> f64| (0..to.len()).map(value).collect();
    let table_of = |columns: Vec<Vec<f64>>| each(&|i| columns[i % channels][i / channels]);

    match &step.operator {
        Operator::Conv(conv) => convolve(conv, step, &inputs),
        Operator::IntegerConv(conv) => convolve_integers(conv, step, &inputs),
        Operator::Round => x.clone(),
        &Operator::MaxPool(window) => each(&|i| {
            taps(window, from, to, i / channels).map(|tap| x[tap.2 * channels + i % channels]).fold(f64::MIN, f64::max)
        }),
        Operator::Csbn(norm) => {
            let of_channel = |c| {
                let before = mean_and_variance(&column(0, c));
                let folded = coefficients(norm, domain_row, c, before, 1.0);
                let after = mean_and_variance(&column(0, c).iter().map(|&x| gated(folded, x)).collect::<Vec<_>>());
                [folded, [after.0, after.1, before.0, before.1]].concat()
            };
            table_of((0..channels).map(of_channel).collect())
        }
        Operator::Split { excitations, cin } => {
            let [mean, variance] =
                [table::OUTPUT_MEAN, table::OUTPUT_VARIANCE].map(|row| &x[row * channels..][..channels]);
            let a = excite(&excitations[0], mean);
            let relevant: Vec<_> = (0..channels).map(|c| a[c] * mean[c]).collect();
            let b = excitations.get(1).map_or(vec![0.0; channels], |second| excite(second, &relevant));
            let of_channel = |c: usize| {
                [&coefficients(cin, 0, c, (mean[c], variance[c]), a[c] * (1.0 - b[c]))[..], &[a[c] * b[c]]].concat()
            };
            table_of((0..channels).map(of_channel).collect())
        }
        Operator::Cin => each(&|i| {
            let t = gated(norm_from(1, i), x[i]);
            gated(norm_from(2, i), t) + inputs[2][table::BYPASS * channels + i % channels] * t
        }),
        Operator::Normalise => {
            each(&|i| gated(norm_from(1, i), x[i]) + inputs.get(2).map_or(0.0, |residual| residual[i]))
        }
        Operator::PixelSummary => x
            .chunks(channels)
            .flat_map(|pixel| [pixel.iter().copied().fold(f64::MIN, f64::max), mean_and_variance(pixel).0])
            .collect(),
        Operator::SpatialMask { gate, is_complement } => each(&|i| {
            let window = Window::square(7, 1, 3);
            let products = taps(window, from, from, i / channels).flat_map(|(ky, kx, pixel)| {
                [0, 1].map(|plane| f64::from(gate.weight[plane * 49 + ky * 7 + kx]) * inputs[2][2 * pixel + plane])
            });
            let mask = inputs[1][i % channels] * sigmoid(products.sum::<f64>() + f64::from(gate.bias));
            x[i] * if *is_complement { 1.0 - mask } else { mask }
        }),
        Operator::Depthwise(filter) => each(&|i| {
            let (c, window) = (i % channels, filter.window);
            let weight =
                |ky: usize, kx: usize| f64::from(filter.affine.weight[(ky * window.width + kx) * channels + c]);
            let sum: f64 = taps(window, from, to, i / channels)
                .map(|(ky, kx, pixel)| weight(ky, kx) * x[pixel * channels + c])
                .sum();
            activated(
                filter.activation.as_ref(),
                c,
                sum + f64::from(filter.affine.bias[c]) + inputs.get(1).map_or(0.0, |residual| residual[i]),
            )
        }),
        Operator::Standardise(norm) => table_of(standardising_lines(norm, x, channels)),
        Operator::NormaliseImage { norm, .. } => {
            let lines = standardising_lines(norm, x, channels);
            each(&|i| lines[i % channels][0] * x[i] + lines[i % channels][1])
        }
        Operator::Gate(gate) => {
            let means: Vec<_> = (0..channels).map(|c| mean_and_variance(&column(0, c)).0).collect();
            [open(gate, &means), vec![0.0; channels]].concat()
        }
        Operator::Rescale(activation) => each(&|i| {
            let (scale, shift) = (inputs[1][i % channels], inputs[1][channels + i % channels]);
            activated(
                activation.as_ref(),
                i % channels,
                scale * x[i] + shift + inputs.get(2).map_or(0.0, |residual| residual[i]),
            )
        }),
        Operator::Gram => each(&|i| {
            let width = to.channels;
            dot(&column(0, width + i / width), &column(0, 2 * width + i % width)) / from.pixels() as f64
        }),
        Operator::Spread => each(&|i| {
            let (width, theta) = (to.channels, &x[i / to.channels * channels..]);
            (0..width).map(|row| theta[row] * inputs[1][row * width + i % width]).sum()
        }),
        Operator::Concat => x
            .chunks(channels)
            .zip(inputs[1].chunks(to.channels - channels))
            .flat_map(|(a, b)| [a, b].concat())
            .collect(),
        Operator::Pool { pooling: Pooling::Mean, .. } => each(&|c| mean_and_variance(&column(0, c)).0),
        Operator::Pool { pooling: Pooling::Max, .. } => each(&|c| column(0, c).into_iter().fold(f64::MIN, f64::max)),
        &Operator::Pool { pooling: Pooling::Gem { exponent }, .. } => each(&|c| {
            let powers: Vec<_> = column(0, c).iter().map(|x| x.max(1e-6).powf(exponent.into())).collect();
            mean_and_variance(&powers).0.powf(1.0 / f64::from(exponent))
        }),
        Operator::Tokens(tokens) => each(&|i| {
            let of_domain = (i / channels < tokens.offset_tokens)
                .then(|| tokens.domain_offsets[domain_row * channels + i % channels]);
            let patch = i.checked_sub(to.len() - from.len()).map_or(0.0, |i| x[i]);
            f64::from(tokens.offsets[i]) + f64::from(of_domain.unwrap_or(0.0)) + patch
        }),
        Operator::Select { tokens, .. } => each(&|i| x[tokens[i / channels] * channels + i % channels]),
        &Operator::Attention { head_size } => attend(x, to.channels, head_size),
        Operator::LayerNorm { affine, epsilon } => {
            let moments: Vec<_> = x.chunks(channels).map(mean_and_variance).collect();
            each(&|i| {
                let ((mean, variance), c) = (moments[i / channels], i % channels);
                (x[i] - mean) / (variance + f64::from(*epsilon)).sqrt() * f64::from(affine.weight[c])
                    + f64::from(affine.bias[c])
            })
        }
        Operator::Route(router) => {
            let cosines: Vec<_> = wide(&router.prototypes).chunks(channels).map(|row| dot(row, x)).collect();
            let last_match = cosines.iter().rposition(|&cosine| cosine > f64::from(router.threshold));
            let chosen = last_match
                .map_or(route::RETAIN, |row| if row < router.trained { route::FORGET } else { route::SUPPRESS });
            vec![chosen.into(), cosines.into_iter().fold(-1.0, f64::max)]
        }
        Operator::Embedding { neck } => {
            let necked: Vec<f64> = each(&|c| f64::from(neck.weight[c]) * x[c] + f64::from(neck.bias[c]));
            let length = necked.iter().map(|x| x * x).sum::<f64>().sqrt();
            each(&|c| necked[c] / length)
        }
    }
}
