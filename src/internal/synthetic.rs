//! Seeded networks and pictures, for self-checks and benchmarks that need no files. They recognise nobody.

use crate::error::Result;
use crate::model::Model;
use crate::model::builder::{self, Builder, Filters, Map};
use crate::model::schema::{Norm, Op, Split, Statistics};
pub use crate::pixels::picture;

/// The domains of every synthetic model.
pub const DOMAINS: [&str; 2] = builder::DOMAINS;

/// A CFD ResNet with eight channels in its stem and one block a stage, on 48×24 pixels.
pub fn narrow_model() -> Result<Model> {
    Ok(resnet("synthetic-narrow", 8, [1, 1, 1, 1], (48, 24)))
}

/// The shapes of `cfd-r50` at 384×128.
pub fn cfd_r50() -> Result<Model> {
    Ok(resnet("synthetic-cfd-r50", 64, [3, 4, 6, 3], (384, 128)))
}

pub(crate) fn resnet(architecture: &str, width: usize, blocks: [usize; 4], size: (usize, usize)) -> Model {
    let (mut net, image) = Builder::new(size, 0);
    // With less variance or more bias, a network this deep would map every picture to one point.
    net.filters = Filters { variance: 2.0, residual_gain: 0.3, bias: (0.0, 0.1) };
    (net.input.mean, net.input.std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
    let mut x = net.stem(&image, width);
    for (stage, (blocks, first_stride)) in blocks.into_iter().zip([1, 2, 2, 1]).enumerate() {
        for block in 0..blocks {
            x = net.bottleneck(&x, width << stage, (4 * width) << stage, if block == 0 { first_stride } else { 1 });
        }
        x = nearly_idle_cfd(&mut net, &x);
    }
    let p = net.tensor(&[1], (3.0, 0.1));
    let pooled = net.reduce(Op::Gem { p }, &x);
    let neck = net.pair(&[x.shape.channels], (1.0, 0.1), (-0.2, 0.1));
    net.finish_as(architecture, &pooled, neck)
}

/// Four modules that strayed further from the identity would make the network chaotic.
fn nearly_idle_cfd(net: &mut Builder, x: &Map) -> Map {
    let channels = x.shape.channels;
    let per_domain = net.per_domain(channels, [(1.7, 0.3), (0.0, 0.2), (0.0, 0.2), (1.0, 0.3)]);
    let per_instance = Statistics::Instance(net.pair(&[channels], (0.05, 0.1), (0.0, 0.1)));
    let [csbn, cin] = [per_domain, per_instance].map(|statistics| {
        let centre = Some(net.tensor(&[channels], (0.0, 0.1)));
        Some(Norm { statistics, centre, gate: Some(net.pair(&[channels], (0.0, 0.1), (1.0, 0.1))) })
    });
    let mut linear = |shape: [usize; 2], bias| net.pair(&shape, (0.0, (shape[1] as f32).sqrt().recip()), (bias, 0.1));
    let hidden = channels / 16;
    let splits = [(); 2].map(|()| Split {
        fc1: linear([hidden, channels], 0.1),
        fc2: linear([channels, hidden], 2.0),
        spatial: None,
    });
    net.node(Op::Cfd { csbn, splits: splits.into(), cin }, x, x.shape)
}
