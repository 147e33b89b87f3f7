"""Each thing that version 2 of the model format adds, in a small graph, against PyTorch's own layers."""

import json

import pytest
import torch
from foreign import closest, worst
from safetensors.torch import save_file

from reid_train.checkpoint import read_checkpoint
from reid_train.engine import CPU_PARITY_BOUND, CUDA_PARITY_BOUND
from reid_train.export import GraphWriter
from reid_train.reference import embed_files
from reid_train.variant import InputFormat

WIDTH, SIDE = 48, 32


class Graph(GraphWriter):
    """A chain of nodes with random weights. A tuple stands for a tensor of that shape."""

    def __init__(self, *nodes):
        super().__init__(torch.float32)
        self.random = torch.Generator().manual_seed(0)
        for fields in nodes:
            source = self.nodes[-1]["name"] if self.nodes else "image"
            self.nodes.append({"name": f"node{len(self.nodes)}", "input": source} | self.filled(fields))

    def filled(self, value):
        if isinstance(value, dict):
            return {key: self.filled(inner) for key, inner in value.items()}
        if not isinstance(value, tuple):
            return value
        values = torch.randn(value, generator=self.random)
        return self.tensor(f"tensor{len(self.tensors)}", 2 * values / max(values[0].numel(), 8) ** 0.5)


def conv(inputs=WIDTH, kernel=(3, 3), outputs=WIDTH, **fields):
    return {"op": "conv", "weight": (outputs, inputs, *kernel), "bias": (outputs,), "stride": 1, "padding": 1} | fields


def line(op, channels=WIDTH, **fields):
    return {"op": op, "weight": (channels,), "bias": (channels,)} | fields


def gate(**fields):
    fc1, fc2 = {"weight": (5, WIDTH), "bias": (5,)}, {"weight": (WIDTH, 5), "bias": (WIDTH,)}
    return {"op": "gate", "fc1": fc1, "fc2": fc2} | fields


def pool(op, **fields):
    return {"op": op, "kernel": 3, "stride": 2, "padding": [0, 1, 1, 0]} | fields


def tokens(count, **fields):
    return {"op": "tokens", "positions": (count, WIDTH)} | fields


STEM = conv(3, (8, 8), stride=8, padding=0)
END = [{"op": "global_pool", "kind": "max"}, {"op": "embedding"}]
ACTIVATIONS = ["gelu_tanh", "quick_gelu", "silu", "relu6", "hard_swish"]
ACTIVATIONS += [{"leaky_relu": 0.3}, {"prelu": (WIDTH,)}, {"elu": 1.5}]
CAMERAS = {"weight": (2, WIDTH), "class_token_only": False}
NEWER = {
    **{f"activation {name}": [STEM, conv(activation=name)] for name in ACTIVATIONS},
    "GELU after groups": [STEM, conv(WIDTH // 2, groups=2, activation="gelu")],
    "GELU after an affine": [STEM, line("affine", activation="gelu")],
    "a linear's activation": [STEM, {"op": "linear", "weight": (8, WIDTH), "bias": (8,), "activation": "silu"}],
    "a norm's activation": [STEM, line("instance_norm", epsilon=0.1, activation="silu")],
    "uneven padding": [STEM, conv(kernel=(1, 5), padding=[0, 1, 0, 3])],
    "uneven max-pool": [STEM, pool("max_pool")],
    "uneven average": [STEM, pool("average_pool")],
    "dilation": [STEM, conv(dilation=2, padding=2), conv(1, groups=WIDTH, dilation=3, padding=3)],
    "large patches": [conv(3, (32, 32), stride=32, padding=0)],
    "a norm of the image": [line("instance_norm", 3, epsilon=0.1), STEM],
    "a norm across channels": [STEM, line("instance_norm", epsilon=0.1, across_channels=True)],
    "a gate's activation": [STEM, gate(residual="node0", activation="relu")],
    "a hidden activation": [STEM, gate(hidden_activation="silu")],
    "a hard gate": [STEM, gate(hard=True)],
    "a context gate": [STEM, line("context_gate", epsilon=1e-3, groups=3)],
    "no class token": [STEM, tokens(16)],
    "a prefix": [STEM, tokens(19, prefix=(3, WIDTH))],
    "cameras": [STEM, tokens(17, class_token=(WIDTH,), domain_offsets=CAMERAS)],
    "a head size": [STEM, conv(outputs=192), {"op": "attention", "heads": 2, "head_size": 32}],
    "a selection": [STEM, {"op": "select", "tokens": [9, 2, 2, 15]}],
}


def saved(path, nodes):
    Graph(*nodes, *END).save(path, "by hand", InputFormat(SIDE, SIDE), ["gate", "hall"])
    return path


@pytest.mark.parametrize("name", NEWER)
def test_the_engine_computes_it_as_pytorch_does_and_only_from_version_2(name, tool, figures, tmp_path):
    model = saved(tmp_path / "model.safetensors", NEWER[name])
    expected = embed_files(model, figures[:2], "hall")
    assert closest(expected) > 10 * CPU_PARITY_BOUND
    assert worst(tool.embed(model, "--domain", "hall", *figures[:2]), expected) < CPU_PARITY_BOUND
    tensors, metadata = read_checkpoint(model)
    save_file(tensors, older := tmp_path / "older.safetensors", metadata | {"format_version": "1"})
    message = tool.run("info", "-m", older, status=2).stderr
    assert "older.safetensors" in message and '"node' in message and "needs format version 2" in message


def test_they_run_together(device, tool, figures, tmp_path):
    nodes = [
        line("instance_norm", 3, epsilon=0.1, across_channels=True),
        conv(3, (7, 7), stride=2, padding=[2, 2, 3, 3]),
        line("instance_norm", epsilon=0.1, across_channels=True, activation={"elu": 1.0}),
        pool("max_pool"),
        conv(1, groups=WIDTH, stride=2, dilation=2, padding=2, activation="hard_swish"),
        gate(hidden_activation="silu", hard=True),
        line("context_gate", epsilon=0.1, groups=1, activation={"prelu": (WIDTH,)}),
        conv(activation="relu6"),
    ]
    model = saved(tmp_path / "model.safetensors", nodes)
    expected, bound = embed_files(model, figures[:2]), CUDA_PARITY_BOUND if device == "cuda" else CPU_PARITY_BOUND
    assert closest(expected) > 10 * bound
    assert worst(tool.embed(model, *figures[:2], device=device), expected) < bound


def test_a_graph_without_them_is_written_as_version_1(tool, tmp_path):
    nodes = [
        STEM,
        conv(activation="gelu"),
        conv(1, groups=WIDTH, activation="relu"),
        gate(),
        pool("max_pool", padding=1),
    ]
    model = saved(tmp_path / "model.safetensors", [*nodes, tokens(5, class_token=(WIDTH,))])
    assert read_checkpoint(model)[1]["format_version"] == "1"
    assert json.loads(tool.run("info", "-m", model, "--json").stdout)["dimension"] == WIDTH


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([STEM, conv(dilation=0)], "dilation must be from 1 to 64"),
        ([STEM, conv(dilation=3, padding=0)], "4x4 input is smaller than its kernel"),
        ([STEM, conv(kernel=(1, 5), padding=[1, 2, 0, 2])], "padding must be less than its kernel"),
        (
            [
                STEM | {"weight": (4096, 3, 8, 8), "bias": (4096,)},
                conv(1, outputs=4096, groups=4096, dilation=64, padding=64),
            ],
            "padded input has more",
        ),
        ([STEM, conv(padding=[1, 1])], "`padding` must be a whole number, or a list of four"),
        ([STEM, pool("max_pool", padding=[0, 0, 0, 2])], "more than half its kernel"),
        ([conv(3, (32, 32), stride=16, padding=0)], "patches of 32"),
        ([STEM, conv(activation={"prelu": (8,)})], "[48]"),
        ([STEM, conv(activation={"elu": 1e39})], "must be finite"),
        ([STEM, conv(activation="mish")], "mish"),
        ([line("instance_norm", 2, epsilon=0.1), STEM], "[3]"),
        ([line("instance_norm", 3, epsilon=0.1, activation="relu"), STEM], "a bare instance norm"),
        ([line("instance_norm", 3, epsilon=0.1), pool("max_pool"), STEM], "that a conv then reads"),
        ([line("instance_norm", 3, epsilon=0.1), STEM, STEM | {"input": "node0"}], "not a feature map"),
        ([STEM, line("instance_norm", 8, epsilon=0.1, across_channels=True)], "[48]"),
        ([STEM, line("context_gate", epsilon=0.1, groups=5)], "do not make 5 equal groups"),
        ([STEM, line("context_gate", epsilon=0.1, groups=0)], "do not make 0 equal groups"),
        ([STEM, {"op": "attention", "heads": 4, "head_size": 4}], "a multiple of 8 up to 128"),
        ([STEM, {"op": "attention", "heads": 1, "head_size": 0}], "not q, k and v"),
        ([STEM, {"op": "select", "tokens": [16]}], "0 to 15"),
        ([STEM, {"op": "select", "tokens": []}], "0 to 15"),
        ([STEM, tokens(18, class_token=(WIDTH,), prefix=(1, WIDTH))], "both a class token and a prefix"),
        ([STEM, tokens(16, domain_offsets=CAMERAS | {"weight": (3, WIDTH)})], "[2, 48]"),
    ],
)
def test_a_bad_use_is_refused(nodes, cause, tool, tmp_path):
    message = tool.run("info", "-m", saved(tmp_path / "model.safetensors", nodes), status=2).stderr
    assert "model.safetensors" in message and cause in message


def test_groups_that_fit_bands_count_as_the_work_that_they_are(tool, figures, tmp_path):
    """The first is ResNeXt-101 32x8d's widest layer."""

    def with_groups(channels):
        return [conv(3, (16, 16), channels, stride=16), conv(channels // 32, outputs=channels, groups=32)]

    model = saved(tmp_path / "model.safetensors", with_groups(2048))
    assert worst(tool.embed(model, figures[0]), embed_files(model, figures[:1])) < CPU_PARITY_BOUND
    message = tool.run("info", "-m", saved(model, with_groups(2304)), status=2).stderr
    assert "with zeros between its groups it has 47775744 weights" in message
