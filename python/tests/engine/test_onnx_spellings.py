"""Each way of spelling an operation in ONNX lowers to the expected nodes, and matches ONNX Runtime."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_text import parse, write
from PIL import Image
from safetensors import safe_open

SCALING = ("--mean", "0.5,0.5,0.5", "--std", "0.25,0.25,0.25")


class Case(NamedTuple):
    nodes: str
    lowered: str
    opset: int = 17
    shape: str = "n, 3, 16, 8"


STEM = "s = Conv<pads=[1, 1, 1, 1]>(x, W[8, 3, 3, 3], W[8]) "
# A filter over the whole map, unlike a mean, tells where each value lay.
FLAT = " flat = Flatten(z) y = MatMul(flat, W[1024, 8])"


def on_map(nodes: str, lowered: str, opset: int = 17) -> Case:
    """The nodes make z from s, and both are [n, 8, 16, 8]."""
    return Case(STEM + nodes + FLAT, f"{lowered} conv embedding", opset)


def activation(nodes: str, name: str, opset: int = 17) -> Case:
    return on_map(nodes, f"conv:{name}", opset)


def pooled(nodes: str, lowered: str, opset: int = 17) -> Case:
    return Case(f"{STEM}{nodes} y = GlobalAveragePool(z)", f"{lowered} global_pool embedding", opset)


RAMP = "a = Add(s, F(3)) b = Clip(a, F(0), F(6)) "
ERF = "a = Div(s, F(1.4142135)) b = Erf(a) c = Add(b, F(1)) "
CUBIC = "b = Mul(a, F(0.044715)) c = Add(s, b) d = Mul(c, F(0.7978846)) e = Tanh(d) f = Add(e, F(1)) "
ACTIVATIONS = {
    "Clip": activation("a = Mul(s, F(4)) z = Clip(a, F(0), F(6))", "relu6"),
    "Clip by attributes": activation("a = Mul(s, F(4)) z = Clip<min=0.0, max=6.0>(a)", "relu6", 9),
    "Max and Min": activation("a = Mul(s, F(4)) b = Max(a, F(0)) z = Min(b, F(6))", "relu6"),
    "Clip to 1": on_map("z = Clip(s, F(0), F(1))", "conv:relu6 affine"),
    "HardSigmoid": on_map("z = HardSigmoid(s)", "conv:relu6 affine"),
    "LeakyRelu": activation("z = LeakyRelu<alpha=0.2>(s)", "leaky_relu"),
    "leaky by Max": activation("a = Mul(s, F(0.1)) z = Max(a, s)", "leaky_relu"),
    "Abs": activation("z = Abs(s)", "leaky_relu"),
    "PRelu": activation("z = PRelu(s, W[8, 1, 1])", "prelu"),
    "Elu": activation("z = Elu<alpha=0.7>(s)", "elu"),
    "SiLU": activation("a = Sigmoid(s) z = Mul(a, s)", "silu"),
    "SiLU as QuickGelu": activation("z = com.microsoft.QuickGelu<alpha=1.0>(s)", "silu"),
    "QuickGelu": activation("z = com.microsoft.QuickGelu(s)", "quick_gelu"),
    "HardSwish": activation("z = HardSwish(s)", "hard_swish"),
    "hard-swish by HardSigmoid": activation("a = HardSigmoid<alpha=0.16666667>(s) z = Mul(s, a)", "hard_swish"),
    "hard-swish divided first": activation(RAMP + "c = Div(s, F(6)) z = Mul(c, b)", "hard_swish"),
    "hard-swish divided last": activation(RAMP + "c = Mul(s, b) z = Mul(c, F(0.16666667))", "hard_swish"),
    "Gelu": activation("z = Gelu(s)", "gelu", 20),
    "Runtime's Gelu": activation("z = com.microsoft.Gelu(s)", "gelu"),
    "GELU halved first": activation(ERF + "d = Mul(s, F(0.5)) z = Mul(d, c)", "gelu"),
    "GELU halved between": activation(ERF + "d = Mul(F(0.5), c) z = Mul(s, d)", "gelu"),
    "GELU halved last": activation(ERF + "d = Mul(s, c) z = Mul(d, F(0.5))", "gelu"),
    "GELU halved by the next layer": on_map(
        ERF + "d = Mul(s, c) e = Transpose<perm=[0, 2, 3, 1]>(d) z = com.microsoft.FusedMatMul<alpha=0.5>(e, W[8, 8])",
        "conv:gelu linear",
    ),
    "Gelu by tanh": activation('z = Gelu<approximate="tanh">(s)', "gelu_tanh", 23),
    "FastGelu": activation("a = Transpose<perm=[0, 2, 3, 1]>(s) z = com.microsoft.FastGelu(a, W[8])", "gelu_tanh"),
    "tanh of Pow": activation(f"a = Pow(s, F(3)) {CUBIC} g = Mul(s, F(0.5)) z = Mul(g, f)", "gelu_tanh"),
    "tanh of products": activation(f"t = Mul(s, s) a = Mul(s, t) {CUBIC} g = Mul(s, f) z = Div(g, F(2))", "gelu_tanh"),
    "tanh of factors": activation(
        """a = Mul(s, F(0.7978846)) b = Mul(F(0.044715), s) c = Mul(b, s) d = Add(F(1), c) e = Mul(a, d) f = Tanh(e)
        g = Add(f, F(1)) h = Mul(g, F(0.5)) z = Mul(s, h)""",
        "gelu_tanh",
    ),
    "after a sum": on_map("a = Conv<group=8>(s, P[8, 1, 1, 1]) b = Sum(a, s) z = HardSwish(b)", "conv conv:hard_swish"),
    "FusedConv": on_map(
        'z = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 6.0]>(s, P[8, 8, 1, 1], W[8], s)',
        "conv conv:relu6",
    ),
}

WINDOWS = {
    "uneven pads": on_map("z = Conv<pads=[2, 0, 0, 2]>(s, W[8, 8, 3, 3])", "conv conv"),
    "1x7": on_map("z = Conv<pads=[0, 3, 0, 3]>(s, W[8, 8, 1, 7])", "conv conv"),
    "dilation": on_map("z = Conv<pads=[2, 2, 2, 2], dilations=[2, 2], group=8>(s, W[8, 1, 3, 3])", "conv conv"),
    "dilation of rows": on_map("z = Conv<pads=[3, 0, 3, 0], dilations=[3, 1]>(s, W[8, 8, 3, 1])", "conv conv"),
    "SAME_UPPER": pooled(
        'a = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(s, W[8, 8, 3, 3]) z = Relu(a)', "conv conv:relu"
    ),
    "SAME_LOWER": on_map('z = Conv<auto_pad="SAME_LOWER">(s, W[8, 8, 4, 2])', "conv conv"),
    "SAME pool": pooled('z = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3, 3], strides=[2, 2]>(s)', "conv max_pool"),
    "Pad and Conv": on_map("a = Pad(s, I[0, 0, 0, 1, 0, 0, 2, 1]) z = Conv(a, W[8, 8, 3, 3])", "conv conv"),
    "Pad by attributes": on_map(
        "a = Pad<pads=[0, 0, 1, 1, 0, 0, 1, 1]>(s) z = AveragePool<kernel_shape=[3, 3]>(a)", "conv average_pool", 9
    ),
    "Pad of some axes": on_map(
        "a = Relu(s) b = Pad(a, I[1, 0, 0, 1], F(0), I[-1, 2]) z = MaxPool<kernel_shape=[2, 2]>(b)",
        "conv:relu max_pool",
        18,
    ),
    "Pad with no floor": on_map(
        "a = Pad(s, I[0, 0, 0, 0, 0, 0, 1, 1], F(-inf)) z = MaxPool<kernel_shape=[2, 2]>(a)", "conv max_pool"
    ),
    "rows, then columns": Case(
        STEM + "a = ReduceMax<axes=[3], keepdims=0>(s) y = ReduceMax<axes=[2], keepdims=0>(a)",
        "conv global_pool embedding",
    ),
    "a stripe": pooled("z = Slice(s, I[4], I[9], I[2])", "conv select"),
    "some channels": on_map(
        "a = Slice(s, I[1], I[7], I[1]) b = Gather<axis=1>(a, I[5, 0, 5]) z = Conv(b, W[8, 3, 1, 1])", "conv conv"
    ),
    "computed weights": on_map(
        """count = ReduceProd<keepdims=0>(I[2, 4]) a = Range(I(-3), I(5), I(1)) b = Mod(a, count) c = Mod(b, I(-3))
        d = Cast<to=1>(c) e = Tile(W[2, 4], I[4, 2]) f, g = Split<axis=1>(e, I[3, 5]) h = Concat<axis=1>(g, f)
        i = Gather<axis=1>(h, I[7, 0, 0, 2, 3, -2, 1, 4]) j = Mul(W[8, 1], F(9)) low = Floor(j) high = Ceil(j)
        k = Less(i, F(0)) l = Greater(d, F(-2)) m = Not(l) o = And(k, l) p = Where(o, low, i) q = Where(m, high, p)
        r = Abs(d) t = Min(q, r) u = Sigmoid(d) v = Max(t, u) w = Unsqueeze(v, I[2, 3]) z = Conv(s, w)""",
        "conv conv",
    ),
    "a difference": on_map("a = Relu(s) b = Sub(F(1), a) z = Sub(s, b)", "conv affine:relu affine"),
}

SQUEEZE = "m = GlobalAveragePool(s) a = Conv(m, W[4, 8, 1, 1], W[4]) "
EXPAND = " c = Conv(b, P[8, 4, 1, 1], W[8]) "


def moments(axes: list[int]) -> str:
    return f"""m = ReduceMean<axes={axes}>(s) d = Sub(s, m) q = Mul(d, d) v = ReduceMean<axes={axes}>(q)
        w = Add(v, F(0.01)) r = Sqrt(w) """


GATES_AND_NORMS = {
    "SiLU gate": on_map(f"{SQUEEZE} t = Sigmoid(a) b = Mul(a, t) {EXPAND} d = Sigmoid(c) z = Mul(s, d)", "conv gate"),
    "hard gate": on_map(
        f"{SQUEEZE} b = Relu(a) {EXPAND} d = HardSigmoid(c) e = Mul(d, s) z = HardSwish(e)", "conv gate:hard_swish"
    ),
    "expanded gate": on_map(
        f"{SQUEEZE} b = Relu(a) {EXPAND} d = Sigmoid(c) size = Shape(s) e = Expand(d, size) z = Mul(s, e)", "conv gate"
    ),
    "context gate": on_map(
        """m = GlobalAveragePool(s) a = Reshape(m, I[0, 2, -1]) b = ReduceMean<axes=[2]>(a) c = Sub(a, b)
        d = Pow(c, F(2)) e = ReduceMean<axes=[2]>(d) f = Add(e, F(0.01)) g = Sqrt(f) h = Div(c, g)
        i = Reshape(h, I[0, 8, 1, 1]) j = Mul(i, P[8, 1, 1]) k = Add(j, W[8, 1, 1]) l = Sigmoid(k) z = Mul(s, l)""",
        "conv context_gate",
    ),
    "gate by GroupNormalization": on_map(
        """m = GlobalAveragePool(s) a = GroupNormalization<num_groups=2>(m, P[8], W[8]) b = Sigmoid(a)
        z = Mul(s, b)""",
        "conv context_gate",
        21,
    ),
    "instance norm": on_map(moments([2, 3]) + "a = Div(d, r) z = Elu(a)", "conv instance_norm:elu"),
    "TensorFlow's instance norm": on_map(
        moments([2, 3])
        + """i = Reciprocal(r) g = Mul(i, P[8, 1, 1]) a = Mul(s, g) b = Mul(m, g) c = Sub(W[8, 1, 1], b)
        z = Add(a, c)""",
        "conv instance_norm",
    ),
    "whole-map norm": on_map(moments([1, 2, 3]) + "i = Div(F(1), r) z = Mul(d, i)", "conv instance_norm"),
    "layer norm of channels": on_map(moments([1]) + "i = Pow(w, F(-0.5)) z = Mul(i, d)", "conv layer_norm"),
    "PyTorch's group norm": on_map(
        """a = Reshape(s, I[0, 1, -1]) b = InstanceNormalization(a, P[1], W[1]) size = Shape(s) c = Reshape(b, size)
        z = Mul(c, P[8, 1, 1])""",
        "conv instance_norm",
    ),
    "TensorFlow's L2": Case(
        STEM
        + """a = ReduceMax<axes=[2, 3], keepdims=0>(s) b = Mul(a, a) c = ReduceSum(b, I[1]) d = Max(c, F(1e-12))
        e = Sqrt(d) f = Reciprocal(e) y = Mul(a, f)""",
        "conv global_pool embedding",
    ),
    "L2 with an epsilon": Case(
        STEM + "a = ReduceSum<keepdims=0>(s, I[2, 3]) b = ReduceL2<axes=[-1]>(a) c = Add(b, F(1e-6)) y = Div(a, c)",
        "conv global_pool embedding",
    ),
    "L2 by a root": Case(
        STEM + "a = GlobalMaxPool(s) b = Pow(a, F(2)) c = ReduceSum(b, I[1]) d = Sqrt(c) y = Div(a, d)",
        "conv global_pool embedding",
    ),
}


def non_local(width: int, weights: str, kind: str) -> Case:
    parts = (f"{name}0 = Conv(s, W[{width}, 8, 1, 1]) {name} = Reshape({name}0, I[0, {width}, -1])" for name in "qkv")
    return on_map(
        f"""{" ".join(parts)} qt = Transpose<perm=[0, 2, 1]>(q) f = MatMul(qt, k) {weights}
        pt = Transpose<perm=[0, 2, 1]>(p) a = MatMul(v, pt) b = Reshape(a, I[0, {width}, 16, 8])
        c = Conv(b, W[8, {width}, 1, 1]) z = Add(c, s)""",
        f"conv conv {kind} conv",
    )


PATCHES = """s = Conv<strides=[4, 4]>(x, W[64, 3, 4, 4]) r = Reshape(s, I[0, 64, -1])
    patches = Transpose<perm=[0, 2, 1]>(r) """
PLACED = PATCHES + "t = Add(patches, W[1, 8, 64]) "
QKV = "".join(f"{name}0 = MatMul(t, W[64, 64]) {name} = Add({name}0, W[64]) " for name in "qkv")
FIRST = " y = Gather<axis=1>(z, I(0))"
ONE_BLOCK = "conv tokens linear attention class_token embedding"
TOKENS = {
    "fast-reid's non-local block": non_local(1, "p = Div(f, F(128))", "non_local"),
    "non-local block with no scale": non_local(8, "p = Identity(f)", "non_local"),
    "non-local block with softmax": non_local(4, "p = Softmax<axis=2>(f)", "attention"),
    "Attention of three axes": Case(
        f"{PLACED}{QKV} z = Attention<q_num_heads=2, kv_num_heads=2, scale=0.3>(q, k, v) {FIRST}", ONE_BLOCK, 23
    ),
    "Runtime's Attention": Case(
        f"{PLACED} z = com.microsoft.Attention<num_heads=2>(t, W[64, 192], W[192]) {FIRST}", ONE_BLOCK
    ),
    "MultiHeadAttention": Case(
        f"{PLACED}{QKV} z = com.microsoft.MultiHeadAttention<num_heads=1>(q, k, v, W[192]) {FIRST}", ONE_BLOCK
    ),
    "heads outermost, and a guard": Case(
        f"""{PLACED} a = MatMul(t, W[64, 120]) b = Reshape(a, I[0, 8, 2, 3, 20]) c = Transpose<perm=[0, 2, 3, 1, 4]>(b)
        q = Gather<axis=2>(c, I(0)) k = Gather<axis=2>(c, I(1)) v = Gather<axis=2>(c, I(2))
        f = com.microsoft.FusedMatMul<transB=1, alpha=0.2>(q, k) none = ConstantOfShape(I[1, 1, 8, 8]) g = Add(f, none)
        p = Softmax(g) nan = IsNaN(p) safe = Where(nan, F(0), p) h = MatMul(safe, v)
        i = Transpose<perm=[0, 2, 1, 3]>(h) j = Reshape(i, I[0, 8, 40]) z = MatMul(j, W[40, 8]) {FIRST}""",
        "conv tokens linear attention class_token linear embedding",
        shape="2, 3, 16, 8",
    ),
    "two tokens after the positions": Case(
        f"""{PLACED} a = Concat<axis=1>(W[1, 1, 64], W[1, 1, 64], t) b = Add(a, W[10, 64])
        z = com.microsoft.SkipLayerNormalization(b, W[1, 10, 64], P[64]) y = ReduceMean<axes=[1], keepdims=0>(z)""",
        "conv tokens layer_norm global_pool embedding",
        shape="1, 3, 16, 8",
    ),
    "a skip that comes first": Case(
        f"{PLACED}a = MatMul(t, W[64, 64]) z = com.microsoft.SkipLayerNormalization(t, a, P[64], W[64], W[64]) {FIRST}",
        "conv tokens class_token class_token linear layer_norm embedding",
    ),
    "two tokens that are both needed": Case(
        f"""{PLACED} a = MatMul(t, W[64, 8]) b = Relu(a) c = MatMul(b, W[8, 8]) d = Gather<axis=1>(c, I(5))
        e = Gather<axis=1>(b, I(0)) y = Concat<axis=1>(d, e)""",
        "conv tokens linear:relu select linear class_token concat embedding",
    ),
    "shuffled tokens": Case(
        f"""{PLACED} a = Slice(t, I[3], I[8], I[1]) b = Slice(t, I[0], I[3], I[1]) c = Concat<axis=1>(a, b)
        d = Reshape(c, I[0, 2, 4, 64]) e = Transpose<perm=[0, 2, 1, 3]>(d) f = Reshape(e, I[0, 8, 64])
        g = Slice(f, I[0], I[3], I[1]) h = Flatten(g)
        y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.1>(h, W[192, 8], W[8])""",
        "conv tokens select conv:leaky_relu embedding",
    ),
}

TO_NCHW, TO_NHWC = "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>"
CHANNELS_LAST = {
    "NHWC": Case(
        f"""a = Pad(x, I[0, 0, 0, 0, 0, 1, 1, 0]) b = {TO_NCHW}(a) c = Conv<strides=[2, 2]>(b, W[8, 3, 3, 3])
        d = {TO_NHWC}(c) e = PRelu(d, W[1, 1, 8]) f = ReduceMean<axes=[1, 2]>(e) g = MatMul(f, W[8, 2]) h = Relu(g)
        i = MatMul(h, W[2, 8]) j = Sigmoid(i) k = Mul(e, j) l = Concat<axis=3>(k, d) m = Reshape(l, I[0, -1])
        y = MatMul(m, W[512, 8])""",
        "conv affine:prelu gate concat conv embedding",
        shape="n, 16, 8, 3",
    ),
    "PINTO's conversion of Intel's networks": Case(
        f"""red, green, blue = Split<axis=3>(x) a = Concat<axis=3>(blue, green, red) b = Mul(a, P[1, 1, 1, 3])
        c = Add(b, W[3]) d = ReduceMean<axes=[0, 1, 2, 3]>(c) e = Sub(c, d) f = Mul(e, e)
        g = ReduceMean<axes=[0, 1, 2, 3]>(f) h = Add(g, F(1e-5)) i = Sqrt(h) j = Div(e, i) k = Mul(j, P[1, 1, 1, 3])
        l = Add(k, W[3]) m = {TO_NCHW}(l) o = Conv<strides=[2, 2], pads=[2, 2, 3, 3]>(m, W[8, 3, 7, 7])
        p = Conv<group=8>(o, W[8, 1, 8, 4]) q = Reshape(p, I[1, 1, 1, 8]) r = Reshape(q, I[1, -1, 1])
        s = Mul(r, P[1, 8, 1]) t = Relu(s) u = Neg(s) v = Relu(u) w = Mul(v, F(-0.3)) z = Add(t, w)
        y = Reshape(z, I[1, -1])""",
        "instance_norm conv conv affine:relu affine:relu affine embedding",
        12,
        "1, 16, 8, 3",
    ),
    "channels reversed by Slice": Case(
        f"a = Slice(x, I[-1], I[-9], I[3], I[-1]) b = {TO_NCHW}(a) z = Conv(b, W[8, 3, 1, 1]) {FLAT}",
        "conv conv embedding",
        shape="n, 16, 8, 3",
    ),
}

CASES = ACTIVATIONS | WINDOWS | GATES_AND_NORMS | TOKENS | CHANNELS_LAST


@pytest.fixture(scope="module")
def pictures(tmp_path_factory: pytest.TempPathFactory, figures: list[Path]) -> list[Path]:
    folder = tmp_path_factory.mktemp("small")
    for figure in figures[:2]:
        Image.open(figure).resize((8, 16)).save(folder / figure.name)
    return sorted(folder.iterdir())


def expected(path: Path, pictures: list[Path], output: str = "y", is_bgr: bool = False) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    batch, *_, last = session.get_inputs()[0].shape
    images = np.float32([Image.open(picture) for picture in pictures]) / 255 * 4 - 2
    images = images[..., ::-1] if is_bgr else images
    images = np.ascontiguousarray(images if last == 3 else images.transpose(0, 3, 1, 2))
    rows = np.array([session.run([output], {"x": part})[0] for part in np.split(images, 2 if batch == 1 else 1)])
    rows = rows.reshape(2, -1) / np.linalg.norm(rows.reshape(2, -1), axis=1, keepdims=True)
    assert np.linalg.norm(rows[0] - rows[1]) > 2e-3
    return rows


def described(path: Path) -> str:
    """Each node's operator, and its activation after a colon."""
    with safe_open(path, "np") as file:
        nodes = json.loads(file.metadata()["graph"])
    names = ([node["op"], *([kind] if isinstance(kind := node.get("activation", {}), str) else kind)] for node in nodes)
    return " ".join(map(":".join, names))


@pytest.mark.parametrize("name", CASES)
def test_it_fuses_and_matches(tool: Any, pictures: list[Path], tmp_path: Path, name: str) -> None:
    nodes, lowered, opset, shape = CASES[name]
    path, is_bgr = write(tmp_path / "model.onnx", nodes, opset, shape), name in CHANNELS_LAST
    tool.run("convert", path, "-o", converted := tmp_path / "model.safetensors", *SCALING, *["--bgr"] * is_bgr)
    assert described(converted) == lowered
    assert np.abs(tool.embed(converted, *pictures) - expected(path, pictures, is_bgr=is_bgr)).max() < 1e-5


def test_the_lowest_format_version_is_written(tool: Any, tmp_path: Path) -> None:
    for name, version in [("GELU halved last", "1"), ("SAME_LOWER", "2"), ("fast-reid's non-local block", "1")]:
        path = write(tmp_path / "model.onnx", CASES[name].nodes)
        tool.run("convert", path, "-o", converted := tmp_path / "model.safetensors")
        with safe_open(converted, "np") as file:
            assert file.metadata()["format_version"] == version, name


def test_one_of_several_outputs_is_chosen_and_the_rest_ignored(tool: Any, pictures: list[Path], tmp_path: Path) -> None:
    nodes = STEM + "inner = GlobalMaxPool(s) y = Conv(inner, W[8, 8, 1, 1]) a = Cos(y) classes = Flatten(a)"
    path = write(tmp_path / "model.onnx", nodes, outputs="classes, y, inner")
    for output in ["y", "inner"]:
        found = tool.embed(path, *pictures, *SCALING, "--onnx-output", output)
        assert np.abs(found - expected(path, pictures, output)).max() < 1e-5
    for flags, message in [
        ([], 'it has 3 outputs ("classes", "y", "inner"), so name the one that is the embedding, as --onnx-output'),
        (["--onnx-output", "other"], 'it has no output "other"; it has "classes", "y", "inner"'),
        (["--onnx-output", "s"], 'its output "s" is not one vector for each image'),
        (["--onnx-output", "classes"], 'node "Cos 3": Cos: this operator is not supported'),
    ]:
        assert f"{path}: {message}" in tool.run("info", path, *flags, status=2).stderr


def test_nodes_may_come_in_any_order(tool: Any, pictures: list[Path], tmp_path: Path) -> None:
    model = parse(CASES["context gate"].nodes)
    onnx.save(model, ordered := tmp_path / "ordered.onnx")
    model.graph.node.reverse()
    onnx.save(model, backwards := tmp_path / "backwards.onnx")
    assert np.array_equal(tool.embed(backwards, *pictures), tool.embed(ordered, *pictures))


ATTEND = PLACED + QKV + "kt = Transpose<perm=[0, 2, 1]>(k) "
REFUSED = {
    "Tanh: it is supported only within GELU": "s = Conv(x, W[8, 3, 1, 1]) ['bad'] z = Tanh(s)",
    "Sigmoid: it is supported only within": STEM + "a = Mul(s, F(1.6)) ['bad'] b = Sigmoid(a) z = Mul(s, b)",
    "Erf: it is supported only within GELU": STEM + "['bad'] a = Erf(s) b = Add(a, F(1)) z = Mul(s, b)",
    "Mul: it is supported only within": STEM + "a = Relu(s) ['bad'] z = Mul(s, a)",
    "Clip: an upper limit is supported only": STEM + "['bad'] z = Clip(s, F(-1), F(1))",
    "Resize: this operator is not supported": STEM + "['bad'] z = Resize(s, , P[4])",
    "com.microsoft.nchwc.Conv: it is laid out for one processor": "['bad'] z = com.microsoft.nchwc.Conv(x)",
    "Conv: its strides are [2, 1]": STEM + "['bad'] z = Conv<strides=[2, 1]>(s, W[8, 8, 1, 1])",
    "Conv: its dilations are [2, 1]": STEM + "['bad'] z = Conv<dilations=[2, 1]>(s, W[8, 8, 3, 3])",
    "Conv: its input was reshaped": STEM + "a = Transpose<perm=[0, 1, 3, 2]>(s) ['bad'] z = Conv(a, W[8, 8, 1, 1])",
    "Pad: only padding with a constant": STEM + "['bad'] z = Pad<mode='reflect'>(s, I[0, 0, 1, 1, 0, 0, 1, 1])",
    "Pad: only rows and columns": STEM + "['bad'] z = Pad(s, I[0, 8, 0, 0, 0, 0, 0, 0])",
    "MaxPool: the Pad before it": STEM
    + "a = Pad(s, I[0, 0, 1, 1, 0, 0, 1, 1]) ['bad'] z = MaxPool<kernel_shape=[3, 3]>(a)",
    "Add: it is not supported between these maps": STEM + "a = Transpose<perm=[0, 3, 2, 1]>(s) ['bad'] z = Add(s, a)",
    "Mul: its constant must be one number, or one for each channel": STEM + "['bad'] z = Mul(s, P[8])",
    "Reshape: it mixes the channels": "s = Conv(x, W[24, 3, 1, 1]) ['bad'] z = Reshape(s, I[0, 16, 24, 8])",
    "ReduceMean: it cannot be run over the axes [0]": STEM + "['bad'] z = ReduceMean<axes=[0]>(s)",
    "InstanceNormalization: a norm in groups": STEM
    + "a = Reshape(s, I[0, 2, -1]) ['bad'] b = InstanceNormalization(a, P[2], W[2]) z = Reshape(b, I[0, 8, 16, 8])",
    "Softmax: it is supported only over the keys": ATTEND + "f = MatMul(q, kt) ['bad'] z = Softmax<axis=1>(f)",
    "MatMul: it is supported only within a non-local block, or attention with no mask": ATTEND
    + "['bad'] f = MatMul(q, kt) g = Add(f, W[8, 8]) p = Softmax(g) a = MatMul(p, v) z = Transpose<perm=[0, 2, 1]>(a)",
    "MatMul: its queries, keys and values must be linear layers of one input": ATTEND
    + "f = MatMul(q, kt) p = Softmax(f) ['bad'] a = MatMul(p, t) z = Transpose<perm=[0, 2, 1]>(a)",
    "Attention: masks": PLACED + QKV + "['bad'] z = Attention<q_num_heads=1, is_causal=1>(q, k, v)",
    "Relu: nothing before it gives its input": STEM + "z = Add(s, a) ['bad'] a = Relu(z)",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_refused_is_named_with_its_node(tool: Any, tmp_path: Path, cause: str) -> None:
    nodes = REFUSED[cause].replace("'", '"') + " y = GlobalAveragePool(z)"
    path = write(tmp_path / "model.onnx", nodes, shape="2, 3, 16, 8")
    assert f'{path}: node "bad": {cause}' in tool.run("info", path, status=2).stderr
