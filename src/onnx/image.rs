//! Moves what a network does to the image before its first filter into the model's preprocessing.

use super::network::{Kind, Network, Piece};
use super::preprocessing::Preprocessing;
use crate::error::FormatError;
use crate::model::InputSpec;

const RGB: [usize; 3] = [0, 1, 2];

/// The network's own scaling goes into `input`, and its channel order into its first weights, so that it takes RGB.
pub(super) fn take_in_preprocessing(
    network: &mut Network,
    input: &mut InputSpec,
    preprocessing: &Preprocessing,
) -> Result<(), FormatError> {
    // The last layer whose channels are still colours, and the colour of each.
    let (mut picture, mut colours) = (0, if preprocessing.is_bgr { [2, 1, 0] } else { RGB });
    let readers = network.reader_counts();
    for index in network.running_order() {
        let is_image = matches!(network.layers[picture].kind, Kind::Image);
        let layer = &mut network.layers[index];
        if layer.inputs[0] != picture {
            continue;
        }
        let can_go = is_image && layer.is_bare() && readers[picture] == 1;
        match &mut layer.kind {
            Kind::Affine(affine) if can_go => {
                if preprocessing.mean.is_none() && preprocessing.std.is_none() {
                    return Err(FormatError::Onnx(
                        "it normalises pixels itself, so name a preset (fast-reid and openvino-retail are for such files), or a mean and std".into(),
                    ));
                }
                for ((weight, bias), colour) in affine.weight.iter().zip(&affine.bias).zip(colours) {
                    input.std[colour] /= weight;
                    input.mean[colour] -= bias * input.std[colour];
                }
                layer.kind = Kind::Image;
            }
            Kind::Piece(Piece::Channels(order))
                if can_go && order.len() == 3 && RGB.iter().all(|c| order.contains(c)) =>
            {
                colours = RGB.map(|channel| colours[order[channel]]);
                layer.kind = Kind::Image;
            }
            Kind::InstanceNorm { affine, .. } | Kind::Norm { affine, .. } if affine.bias.len() == 3 => {
                put_in_rgb(&mut affine.weight, colours);
                put_in_rgb(&mut affine.bias, colours);
            }
            Kind::Conv { affine, groups, .. } => {
                if *groups != 1 && colours != RGB {
                    return Err(layer.refusal("a first convolution in groups cannot take BGR"));
                }
                if *groups == 1 {
                    let depth = affine.weight.len() / affine.bias.len();
                    affine.weight.chunks_mut(depth).for_each(|filter| put_in_rgb(filter, colours));
                }
                break;
            }
            _ => break,
        }
        picture = index;
    }
    Ok(())
}

/// Each third of `values` belongs to one of `colours`.
fn put_in_rgb(values: &mut [f32], colours: [usize; 3]) {
    let (old, third) = (values.to_vec(), values.len() / 3);
    for (part, colour) in old.chunks(third).zip(colours) {
        values[colour * third..][..third].copy_from_slice(part);
    }
}
