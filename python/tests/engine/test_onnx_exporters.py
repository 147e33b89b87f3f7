"""Transformers and mobile networks as both of PyTorch's exporters and ONNX Runtime's optimisers write them."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers import optimizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from test_onnx import HEIGHT, WIDTH, Net, assert_close, imagenet, operators, pixels_of, unit
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import SqueezeExcitation

PATCH, CHANNELS = 8, 128
TOKENS = 1 + HEIGHT * WIDTH // PATCH**2


class Transformer(nn.Module):
    """Three blocks: timm's with heads of 32, CLIP's with heads of 64, and one written out with a head of 128."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, CHANNELS, PATCH, PATCH)
        self.class_token = nn.Parameter(torch.randn(1, 1, CHANNELS) / 10)
        self.positions = nn.Parameter(torch.randn(1, TOKENS, CHANNELS) / 10)
        self.norms = nn.ModuleList(nn.LayerNorm(CHANNELS) for _ in range(7))
        self.qkv = nn.Linear(CHANNELS, 3 * CHANNELS)
        self.attention = nn.MultiheadAttention(CHANNELS, 2)
        self.linears = nn.ModuleList(nn.Linear(CHANNELS, CHANNELS) for _ in range(11))

    def forward(self, x: Tensor) -> Tensor:
        norms, linears = iter(self.norms), iter(self.linears)

        def mlp(x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
            hidden = activation(next(linears)(next(norms)(x)))
            return x + next(linears)(hidden)

        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions

        heads = self.qkv(next(norms)(x)).reshape(x.shape[0], TOKENS, 3, 4, 32).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads.unbind(0))
        x = mlp(x + next(linears)(mixed.transpose(1, 2).reshape(x.shape)), functional.gelu)

        y = next(norms)(x).transpose(0, 1)
        x = x + self.attention(y, y, y, need_weights=False)[0].transpose(0, 1)
        x = mlp(x, lambda x: x * torch.sigmoid(1.702 * x))

        y = next(norms)(x)
        q, k, v = (next(linears)(y) for _ in range(3))
        x = x + next(linears)((q @ k.transpose(1, 2) / CHANNELS**0.5).softmax(2) @ v)
        return next(norms)(mlp(x, partial(functional.gelu, approximate="tanh")))[:, 0]


def mobile() -> nn.Module:
    """A block each of MobileNetV2, MobileNetV3, EfficientNet and SE-ResNet."""

    def block(activation: nn.Module, kernel: int, gate: nn.Module, after: nn.Module) -> nn.Module:
        spatial = unit(32, 32, kernel, groups=32, relu=False)
        body = nn.Sequential(unit(16, 32, relu=False), activation, spatial, activation, gate, unit(32, 16, relu=False))
        return Net(lambda x, body, after: after(x + body(x)), body=body, after=after)

    return nn.Sequential(
        unit(3, 16, 3, 2),
        block(nn.ReLU6(), 3, nn.Identity(), nn.Identity()),
        block(nn.Hardswish(), 5, SqueezeExcitation(32, 8, scale_activation=nn.Hardsigmoid), nn.PReLU(16)),
        block(nn.SiLU(), 3, SqueezeExcitation(32, 4, nn.SiLU), nn.ELU()),
        Net(lambda x, conv, gate: torch.relu(gate(conv(x)) + x), conv=unit(16, 16), gate=SqueezeExcitation(16, 2)),
        nn.Conv2d(16, 16, 3, padding=2, dilation=2),
        nn.LeakyReLU(0.2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


NETWORKS = {"transformer": Transformer, "mobile": mobile}
LOWERED = {
    "transformer": "conv tokens "
    + "layer_norm linear attention linear layer_norm linear linear " * 2
    + "layer_norm linear attention class_token class_token linear layer_norm linear linear layer_norm embedding",
    "mobile": "conv conv conv conv conv conv gate conv conv conv gate conv conv gate affine conv global_pool embedding",
}


@pytest.fixture(scope="module")
def images(figures: list[Path]) -> np.ndarray:
    return np.ascontiguousarray(imagenet(pixels_of(figures[:2])))


@pytest.fixture(scope="module")
def exported(images: np.ndarray, tmp_path_factory: pytest.TempPathFactory) -> Callable[[str, str, int], Path]:
    @cache
    def export(name: str, exporter: str, opset: int) -> Path:
        torch.manual_seed(0)
        network, example = NETWORKS[name](), torch.from_numpy(images)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
                module.momentum = 1.0
                nn.init.uniform_(module.weight, 0.5, 1.5)
                nn.init.normal_(module.bias, std=0.2)
        network(example)
        options = {"dynamic_axes": {"x": {0: "batch"}}}
        if exporter == "dynamo":
            options = {"dynamic_shapes": ({0: "batch"},), "external_data": False, "verbose": False}
        path = tmp_path_factory.mktemp("exported") / "model.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network.eval(),
                (example,),
                path,
                input_names=["x"],
                opset_version=opset,
                dynamo=exporter == "dynamo",
                **options,
            )
        return path

    return export


def onnx_runtime(path: Path, images: np.ndarray) -> np.ndarray:
    rows = onnxruntime.InferenceSession(path).run(None, {"x": images})[0]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def optimised(path: Path, output: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(output)
    onnxruntime.InferenceSession(path, options)


def optimised_as_a_vit(path: Path, output: Path) -> None:
    optimizer.optimize_model(onnx.load(path), "vit", opt_level=0).save_model_to_file(str(output))


EXPORTS = [
    ("transformer", "torchscript", 14),
    ("transformer", "torchscript", 17),
    ("transformer", "dynamo", 18),
    ("transformer", "dynamo", 23),
    ("mobile", "torchscript", 9),
    ("mobile", "torchscript", 17),
    ("mobile", "dynamo", 21),
]


@pytest.mark.parametrize(("name", "exporter", "opset"), EXPORTS)
def test_every_export_lowers_to_the_same_nodes_and_matches(
    tool: Any,
    figures: list[Path],
    images: np.ndarray,
    exported: Any,
    tmp_path: Path,
    name: str,
    exporter: str,
    opset: int,
) -> None:
    paths = [exported(name, exporter, opset)]
    for optimise in [optimised, optimised_as_a_vit][: 1 + (name == "transformer")]:
        optimise(paths[0], path := tmp_path / f"{optimise.__name__}.onnx")
        assert any(node.domain == "com.microsoft" for node in onnx.load(path).graph.node)
        paths.append(path)
    for path in paths:
        assert operators(tool, path) == LOWERED[name], path.name
        assert_close(tool.embed(path, *figures[:2]), onnx_runtime(path, images))


@pytest.mark.parametrize("name", NETWORKS)
def test_both_back_ends_run_them_from_fp32_and_fp16_files(
    tool: Any, figures: list[Path], images: np.ndarray, exported: Any, tmp_path: Path, name: str, device: str
) -> None:
    path = exported(name, "torchscript", 14 if name == "transformer" else 17)
    expected = onnx_runtime(path, images)
    assert_close(tool.embed(path, *figures[:2], device=device), expected, device)
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=name == "mobile"), half := tmp_path / "half.onnx")
    assert operators(tool, half) == LOWERED[name]
    # Its weights were rounded, as they are for CUDA.
    assert_close(tool.embed(half, *figures[:2], device=device), expected, "cuda")
