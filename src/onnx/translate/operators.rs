//! Every operator that may read pictures, and what it becomes.

use rten_onnx::onnx::DataType;

use super::{Map, Translator, Value};
use crate::onnx::call::{Call, Lowered, permutation};
use crate::onnx::constant::is_integer;
use crate::onnx::network::{Activation, Kind, Piece};
use crate::onnx::reshape;

impl Translator<'_> {
    pub(super) fn on_maps(&mut self, call: &Call) -> Lowered<Vec<Value>> {
        let map = match call.op.as_str() {
            "Split" => return self.split(call),
            "com.microsoft.SkipLayerNormalization" => return self.skip_layer_norm(call),
            "Add" | "Sub" | "Mul" | "Div" => self.arithmetic(call)?,
            "Sum" => self.sum_of_inputs(call)?,
            "Max" | "Min" => self.extremum(call)?,
            "Concat" => self.concat(call)?,
            "MatMul" | "com.microsoft.FusedMatMul" => self.matmul(call)?,
            "Where" => self.guarded_softmax(call)?,
            _ => match self.value(call, 0)?.clone() {
                Value::Map(x) => self.on_one_map(call, &x)?,
                _ => return Err("this operator is not supported with a constant as its first input".into()),
            },
        };
        Ok(vec![Value::Map(map)])
    }

    fn on_one_map(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        match call.op.as_str() {
            "Identity" | "Dropout" => Ok(x.clone()),
            "Cast" if !is_integer(DataType(call.integer("to", 0) as i32)) => Ok(x.clone()),
            "CastLike" if !self.constant(call, 1)?.is_integer => Ok(x.clone()),
            op if reshape::is_reshape(op) => {
                let sizes = reshape::reshaped(call, &x.layout.sizes(), self.list(call, 1, "axes")?)?;
                Ok(x.laid(x.layout.reshaped(&sizes)?))
            }
            "Transpose" => Ok(x.laid(x.layout.transposed(&permutation(call, x.layout.rank())?))),
            "Expand" => self.expand(call, x),
            "Slice" => self.slice(call, x),
            "Gather" => self.gather(call, x),

            "Pad" => self.pad(call, x),
            "Conv" => self.conv(call, x),
            "com.microsoft.FusedConv" => self.fused_conv(call, x),
            "MaxPool" | "AveragePool" => self.pool(call, x),
            "Gemm" => self.gemm(call, x),
            "com.microsoft.FusedGemm" => self.fused_gemm(call, x),

            "GlobalAveragePool" | "GlobalMaxPool" => self.global_pool(call, x),
            "ReduceMean" | "ReduceMax" | "ReduceSum" | "ReduceL2" => self.reduce(call, x),
            "BatchNormalization" => self.batch_norm(call, x),
            "InstanceNormalization" => self.instance_norm(call, x),
            "GroupNormalization" => self.group_norm(call, x),
            "LayerNormalization" => self.layer_norm(call, x),
            "LpNormalization" => self.unit_length(call, x),

            "Softmax" => self.softmax(call, x),
            "Attention" => self.standard_attention(call, x),
            "com.microsoft.Attention" => self.projecting_attention(call, x),
            "com.microsoft.MultiHeadAttention" => self.multi_head_attention(call, x),

            "Clip" => self.clip(call, x, self.number(call, 1, "min")?, self.number(call, 2, "max")?),
            "PRelu" => self.prelu(call, x),
            "com.microsoft.BiasGelu" => self.biased(call, x, Activation::Gelu),
            "com.microsoft.FastGelu" => self.biased(call, x, Activation::GeluTanh),
            "Neg" => self.line(call, x, -1.0, 0.0),
            "Pow" => self.apply(call, Piece::Power(self.constant(call, 1)?.scalar()?), x),
            op => {
                let parameters = ["alpha", "beta"].map(|name| call.attribute(name).map(|_| call.float(name, 0.0)));
                self.function(call, x, op, parameters)
            }
        }
    }

    /// The functions of one number, which ONNX Runtime's fused operators name too.
    pub(super) fn function(
        &mut self,
        call: &Call,
        x: &Map,
        name: &str,
        [alpha, beta]: [Option<f32>; 2],
    ) -> Lowered<Map> {
        let activation = match name {
            "Relu" => return self.rectify(call, x),
            "Clip" => return self.clip(call, x, alpha, beta),
            "HardSigmoid" => return self.hard_sigmoid(call, x, alpha.unwrap_or(0.2), beta.unwrap_or(0.5)),
            "com.microsoft.QuickGelu" => return self.swish(call, x, alpha.unwrap_or(1.702)),
            "Sigmoid" => return self.apply(call, Piece::Sigmoid, x),
            "Tanh" => return self.apply(call, Piece::Tanh, x),
            "Erf" => return self.apply(call, Piece::Erf, x),
            "IsNaN" => return self.apply(call, Piece::IsNan, x),
            "Sqrt" => return self.apply(call, Piece::Power(0.5), x),
            "Reciprocal" => return self.apply(call, Piece::Power(-1.0), x),
            "LeakyRelu" => Activation::Leaky(vec![alpha.unwrap_or(0.01)]),
            "Abs" => Activation::Leaky(vec![-1.0]),
            "Elu" => Activation::Elu(alpha.unwrap_or(1.0)),
            "HardSwish" => Activation::HardSwish,
            "Gelu" if call.text("approximate") == Some("tanh") => Activation::GeluTanh,
            "Gelu" | "com.microsoft.Gelu" => Activation::Gelu,
            _ => return Err(unsupported(call)),
        };
        self.apply(call, Kind::Activate(activation), x)
    }
}

fn unsupported(call: &Call) -> String {
    if call.op.starts_with("com.microsoft.nchwc.") {
        return "it is laid out for one processor, so save the file at ONNX Runtime's extended level or below".into();
    }
    "this operator is not supported".into()
}
