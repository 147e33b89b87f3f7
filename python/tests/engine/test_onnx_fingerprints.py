"""Galleries hold their model's fingerprint, so a file that a release has accepted must always lower to one model.

Never change a value here. Those of `RELEASED` came from version 0.1.0, and cover every pattern that it took.
Those of `LATER` cover the kinds of node that have come since.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_text import parse
from test_onnx_spellings import CASES


class Case(NamedTuple):
    nodes: str
    opset: int = 17
    shape: str = "1, 3, 16, 8"
    flags: tuple[str, ...] = ()


STEM = "s = Conv<pads=[1, 1, 1, 1]>(x, W[8, 3, 3, 3], W[8]) "
POOL = " y = GlobalAveragePool(z)"
NORM = "P[8], W[8], W[8], P[8]"
HALF_NORM = "P[4], W[4], W[4], P[4]"
SCALED = "a = Sub(x, P[1, 3, 1, 1]) b = Div(a, P[3, 1, 1]) z = Conv<strides=[2, 2]>(b, W[8, 3, 3, 3])" + POOL
FILTERS = f"""{STEM} a = BatchNormalization<epsilon=0.001>(s, {NORM}) b = Relu(a)
    c = Conv<group=8, pads=[1, 1, 1, 1], dilations=[1, 1]>(b, W[8, 1, 3, 3]) d = Clip(c, F(0))
    e = Conv<group=2, strides=[2, 2], auto_pad="VALID">(d, W[16, 4, 3, 1], W[16]) z = Conv(e, W[8, 16, 1, 1]) {POOL}"""

RELEASED = {
    "filters": Case(FILTERS),
    "filters in BGR": Case(FILTERS, 11, "n, 3, 16, 8", ("--bgr", "--preset", "youtu")),
    "open sizes": Case(FILTERS, 20, "n, c, h, w", ("--preset", "tao")),
    "another size": Case(FILTERS, 13, "4, 3, 16, 8", ("--size", "20x12", "--resize", "opencv-cubic")),
    "own scaling": Case(SCALED, flags=("--preset", "fast-reid")),
    "own scaling in BGR": Case(SCALED, flags=("--mean", "0.1,0.2,0.3", "--std", "0.4,0.5,0.6", "--bgr")),
    "sums": Case(f"""{STEM} a = Conv(s, W[8, 8, 1, 1]) b = Conv(s, W[8, 8, 1, 1]) c = Add(a, b) d = Relu(c)
        e = Conv(d, W[8, 8, 1, 1]) f = Add(d, e) g = BatchNormalization(f, {NORM}) h = Relu(g) i = Add(h, h)
        j = Add(i, s) k = Relu(j) z = Relu(k) {POOL}"""),
    "constants": Case(f"""{STEM} a = Mul(P[8, 1, 1], s) b = Add(F(0.5), a) c = Relu(b) d = Sub(c, W[1, 8, 1, 1])
        e = Div(d, F(3)) f = Add(e, s) g = Mul(f, F(2)) z = Mul(g, F(0.5)) {POOL}"""),
    "PReLU in pieces": Case(f"""{STEM} a = Relu(s) b = Mul(s, F(-1)) c = Relu(b) d = Mul(c, W[8, 1, 1])
        z = Add(a, d) {POOL}"""),
    "pools": Case(f"""{STEM} a = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(s)
        b = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a) c = Pad(b, I[0, 0, 0, 0, 0, 0, 0, 0])
        d = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(c)
        e = AveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(d) f = AveragePool<kernel_shape=[4, 2]>(e)
        g = MaxPool<kernel_shape=[4, 2]>(e) h = GlobalMaxPool(d) i = ReduceMax<axes=[-1, -2]>(a)
        j = ReduceMean<axes=[2, 3]>(i) y = Concat<axis=1>(f, g, h, j)"""),
    "instance norms": Case(f"""{STEM} a = InstanceNormalization<epsilon=0.01>(s, P[8], W[8])
        b = BatchNormalization(a, {NORM}) c = Add(b, s) d = Relu(c) e = InstanceNormalization(d, P[8], W[8])
        z = Relu(e) {POOL}"""),
    "IBN by Split": Case(f"""{STEM} a, b = Split<axis=1>(s, I[4, 4]) c = InstanceNormalization(a, P[4], W[4])
        d = BatchNormalization(b, {HALF_NORM}) e = Concat<axis=1>(c, d) f = Relu(e) g, h = Split<axis=1>(f)
        i = BatchNormalization(h, {HALF_NORM}) j = InstanceNormalization(g, P[4], W[4]) k = Concat<axis=-3>(j, i)
        z = Mul(k, P[8, 1, 1]) {POOL}"""),
    "IBN by Slice": Case(
        f"""{STEM} a = Slice(s, I[0], I[4], I[1]) b = Slice(s, I[0, -4], I[1, 99], I[0, 1], I[1, 1])
        c = InstanceNormalization(a, P[4], W[4]) d = BatchNormalization(b, {HALF_NORM}) e = Concat<axis=1>(c, d)
        f = Add(e, s) g = Slice(f, I[0], I[99], I[2]) z = Concat<axis=1>(g, s, e) {POOL}""",
        opset=11,
    ),
    "gates": Case(f"""{STEM} a = GlobalAveragePool(s) b = Conv(a, W[1, 8, 1, 1], W[1]) c = Relu(b)
        d = Conv(c, W[8, 1, 1, 1], W[8]) e = Sigmoid(d) f = Mul(s, e) g = ReduceMean<axes=[2, 3], keepdims=0>(f)
        h = Gemm<transB=1>(g, W[3, 8], W[3]) i = Relu(h) j = MatMul(i, W[3, 8]) k = Add(j, W[8]) l = Sigmoid(k)
        m = Reshape(l, I[0, -1, 1, 1]) n = Mul(m, f) o = Add(s, n) z = Relu(o) {POOL}"""),
    "GeM and a neck": Case(f"""{STEM} a = Clip(s, F(1e-6)) p = Constant<value=float[1] {{3.0}}>() b = Pow(a, p)
        c = GlobalAveragePool(b) root = Reciprocal(p) d = Pow(c, root) e = BatchNormalization(d, {NORM})
        f = Gather<axis=3>(e, I(0)) y = Gather<axis=2>(f, I(0))"""),
    "linear layers": Case(f"""{STEM} a = Reshape(s, I[0, 8, -1]) b = Relu(a) c = ReduceMean<axes=[2]>(b)
        d = Flatten(c) e = Gemm<alpha=0.3, beta=0.7>(d, W[8, 16], W[16]) f = Dropout(e) g = Cast<to=1>(f)
        h = Identity(g) i = Relu(h) j = MatMul(i, W[16, 8]) k = BatchNormalization(j, {NORM})
        y = LpNormalization<axis=1>(k)"""),
    "L2 in pieces": Case(
        f"""{STEM} a = ReduceMax<keepdims=0>(s, I[2, 3]) b = BatchNormalization(a, {NORM}) c = ReduceL2(b, I[1])
        d = Clip(c, F(1e-12)) e = Max(d, F(1e-9)) size = Shape(b) f = Expand(e, size) y = Div(b, f)""",
        opset=18,
        shape="2, 3, 16, 8",
    ),
    "arithmetic on constants": Case(f"""{STEM} a = GlobalMaxPool(s) size = Shape<start=0, end=2>(a)
        count = Gather(size, I(0)) n = Unsqueeze(count, I[0]) one = Constant<value_ints=[3]>() half = Div(one, I[2])
        open = Neg(half) flat = Concat<axis=0>(n, open) b = Reshape(a, flat) turned = Transpose(P[8, 16])
        cut = Slice(turned, I[15], I[0], I[0], I[-2]) root = Sqrt(cut) like = CastLike(root, b)
        fill = ConstantOfShape<value=float[1] {{0.9}}>(I[8, 8]) less = Sub(like, fill) square = Mul(less, less)
        third = Div(square, F(3)) sum = Add(third, W[8, 8]) c = MatMul(b, sum) d = Unsqueeze(c, I[-1])
        y = Squeeze(d, I[2])"""),
    "names and unread nodes": Case(f"""["image"] s = Conv(x, W[8, 3, 1, 1]) unread = Sigmoid(s)
        u, v = Split<axis=1>(s) ["twin"] a = Conv(s, W[8, 8, 1, 1]) ["twin"] b = Conv(a, W[8, 8, 1, 1]) c = Relu(b)
        ["embedding"] z = Conv(c, W[8, 8, 1, 1]) ["twin"] {POOL}"""),
}

FINGERPRINTS = {
    "filters": "eec9159bb6e8bf54a314746925b76259",
    "filters in BGR": "fa980f7c5bef3a45cf1086df934bbfa7",
    "open sizes": "ddbd9a25f30845532755515b8abd6008",
    "another size": "8ba7c98af6c6bb607ef7de907cb77c92",
    "own scaling": "e50d4c2e8e1bdbed5de99cc83f442cdd",
    "own scaling in BGR": "985ff8f18770f5fa3d96d353e3181764",
    "sums": "11ec64ad00b5acfc668c12e178e8a7c7",
    "constants": "71d4b242064ece67f8bb28d007eefc6f",
    "PReLU in pieces": "6c15c55759e0f2aacd0853a9cc166204",
    "pools": "19c8a293307c837a2806d32424c0811a",
    "instance norms": "f1240babf174c6eb010a377afcec3bb7",
    "IBN by Split": "440fc0a964f69ac5b9802f328a2ed8e7",
    "IBN by Slice": "a66d257705c1725df89145f51fc16e49",
    "gates": "f801c4eb7caa5420aa9be0df63303c35",
    "GeM and a neck": "ecf5e91620abd6eb282840103f95c299",
    "linear layers": "f46c74d24373227cf575f48700b94cde",
    "L2 in pieces": "f74cdc26aa49ab38d687ee9513e52040",
    "arithmetic on constants": "8acdef5fa0d82f0a566af48f9e6f7eb3",
    "names and unread nodes": "f6df3a1077c5fc87b52cd5f51f53b009",
    "fp16": "f5300f5503f88745f1b5951cd6bb478d",
}

LATER = {
    "PRelu": "194f719b30ab45f3d3e79feffe5b7cf8",
    "HardSigmoid": "2f01f58b077c22598cf8ea56d9eba38d",
    "tanh of Pow": "6db43082e7258dd6d3614fc615167600",
    "SAME_UPPER": "e4a54816490c3a23a048e59c7437e195",
    "dilation": "9c3073c7cd1a9aae43526b1bc537d895",
    "Pad of some axes": "4c0809cdad4801fd5c6bd64e9e6c4366",
    "SiLU gate": "111310a58e1fd8e4879700a891a4e08f",
    "hard gate": "cdf93b73c37abd271b6392d142c8e57b",
    "context gate": "ae6494629a42465b9813393f954a7193",
    "fast-reid's non-local block": "3943f5cb4270bedce3facbe9eb3b88c9",
    "MultiHeadAttention": "3ae6180855bfe606c05fbd0feffec283",
    "heads outermost, and a guard": "add2c2dea260c457fcdfc0f8be9e7faf",
    "two tokens after the positions": "2d2f482ac7267b1050e43d091c62625d",
    "shuffled tokens": "5c53578f340647e0b4c67e45c558321e",
    "NHWC": "aa677ee91879d153ae6750e00bc26d17",
    "PINTO's conversion of Intel's networks": "965f1b7c4ce9690d6cb86a650008655f",
}


def fingerprints(tool: Any, folder: Path, model: onnx.ModelProto, flags: tuple[str, ...] = ()) -> set[str]:
    """Of the file, and of its conversion."""
    onnx.save(model, path := folder / "model.onnx")
    tool.run("convert", path, "-o", converted := folder / "model.safetensors", *flags)
    return {tool.json("info", path, *flags)["fingerprint"], tool.json("info", converted)["fingerprint"]}


@pytest.mark.parametrize("name", RELEASED)
def test_a_file_and_its_conversion_keep_their_fingerprint(tool: Any, tmp_path: Path, name: str) -> None:
    nodes, opset, shape, flags = RELEASED[name]
    assert fingerprints(tool, tmp_path, parse(nodes, opset, shape), flags) == {FINGERPRINTS[name]}


@pytest.mark.parametrize("kind", ["float16", "float64"])
def test_so_do_weights_of_other_types_that_are_listed_as_inputs(tool: Any, tmp_path: Path, kind: str) -> None:
    model = parse(FILTERS)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.dtype(kind)), tensor.name))
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    assert fingerprints(tool, tmp_path, model) == {FINGERPRINTS["fp16" if kind == "float16" else "filters"]}


@pytest.mark.parametrize("name", LATER)
def test_so_do_the_files_that_later_versions_took(tool: Any, tmp_path: Path, name: str) -> None:
    model = parse(CASES[name].nodes, CASES[name].opset, CASES[name].shape)
    assert fingerprints(tool, tmp_path, model, ("--preset", "openvino-retail")) == {LATER[name]}


def test_bf16_weights_are_read_exactly(tool: Any, tmp_path: Path) -> None:
    narrow, wide = parse(FILTERS), parse(FILTERS)
    for ours, twin in zip(narrow.graph.initializer, wide.graph.initializer, strict=True):
        values = numpy_helper.to_array(ours).astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
        ours.CopyFrom(numpy_helper.from_array(values, ours.name))
        twin.CopyFrom(numpy_helper.from_array(values.astype(np.float32), ours.name))
    assert fingerprints(tool, tmp_path, narrow) == fingerprints(tool, tmp_path, wide) != {FINGERPRINTS["filters"]}
