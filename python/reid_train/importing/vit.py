"""A ViT's layers, which run the checkpoint's own tensors literally and write the graph. Values are [N, tokens, C]."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import schema
from ..export import GraphWriter
from ..reference_layers import ACTIVATIONS
from ..vit import HEAD_SIZE, VitShape
from .lora import Adapter
from .settings import Settings
from .trace import BatchNorm, Map
from .vit_input import count_heads, fit_positions, name_cameras, read_configs
from .vit_names import HUB_QKV, VitNames, tensor_of
from .weights import Weights

# Where one block runs several times, its nodes' names start with the pass and this, and they share their tensors.
PASS = "/"


class Folded(NamedTuple):
    """A layer's literal output, and the one weight and bias that the graph has for it."""

    value: Tensor
    weight: Tensor
    bias: Tensor


class VitTrace:
    """Making one settles the input's size. Nodes are named as `export_vit` names them."""

    def __init__(self, weights: Weights, adapter: Adapter | None, settings: Settings, writer: GraphWriter) -> None:
        self.weights, self.adapter, self.settings, self.writer = weights, adapter, settings, writer
        # Each node's first token, in the literal pass.
        self.probes: dict[str, Tensor] = {}
        self.cameras: Sequence[str] = ()
        self.names = names = VitNames.of(weights, settings.preset)
        self.is_clip = settings.preset == "clip-reid"
        self.is_scaled = any(name.endswith(tuple(names.scales.values())) for name in weights.tensors)
        # TransReID's and fast-reid's "small" ViT has no such bias, and scales its scores by its whole width.
        self.is_small = settings.preset in ("transreid", "fast-reid-vit") and not weights.has(r".*\.qkv\.bias")
        if adapter:
            adapter.attach(weights, names.respell)

        width, _, patch, _ = weights.take(f"{names.prefix}{names.patches}.weight", None, 3, None, None).shape
        read_configs(weights, settings)
        self.heads = count_heads(weights, settings, width, self.is_small)
        batch_axis = () if self.is_clip else (1,)
        self.class_token = weights.take(names.prefix + names.class_token, *batch_axis * 2, width).flatten()
        self.positions = fit_positions(weights, names.prefix + names.positions, batch_axis, width, patch, settings)
        hidden = len(weights.take(f"{names.block(0)}.{names.layers['fc1']}.weight", None, width))
        depth = weights.count(names.prefix + names.blocks)
        self.shape = VitShape(width, depth, hidden, patch, settings["stride"], settings["layer_norm_eps"])

    def node(self, name: str, operator: schema.Operator, source: str, y: Tensor) -> Map:
        self.probes[name] = y[:, 0]
        return Map(self.writer.add(name, source, operator), y)

    def layer(self, name: str, operator: Callable[[schema.Pair], schema.Operator], x: Map, folded: Folded) -> Map:
        return self.node(name, operator(self.writer.pair(name.rpartition(PASS)[2], *folded[1:])), x.node, folded.value)

    def select(self, name: str, x: Map, tokens: list[int]) -> Map:
        return self.node(name, schema.Select(tokens), x.node, x.value[:, tokens])

    def first_token(self, x: Map) -> Map:
        name, y = f"{x.node}.class", x.value[:, :1]
        return Map(name, y) if name in self.probes else self.node(name, schema.ClassToken(), x.node, y)

    def norm(self, name: str, x: Map, layer: str, neck: BatchNorm | None = None) -> Map:
        weight, bias = self.weights.pair(layer, self.shape.width)
        y = functional.layer_norm(x.value, weight.shape, weight, bias, self.shape.epsilon)
        if neck:
            scale, shift = neck.folded()
            y, weight, bias = neck(y.mT).mT, weight * scale, bias * scale + shift
        return self.layer(name, partial(schema.LayerNorm, epsilon=self.shape.epsilon), x, Folded(y, weight, bias))

    def _linear(self, x: Map, block: str, role: str, outputs: int) -> Folded:
        """With its adapter and its layer scale."""
        layer = f"{block}.{self.names.layers[role]}"
        weight = self.weights.take(name := tensor_of(layer, "weight"), outputs, x.value.shape[2])
        is_unbiased = self.is_small and role == "qkv"
        bias = (
            torch.zeros(outputs) if is_unbiased else self.weights.take(tensor_of(layer, "bias"), outputs, fitting=name)
        )
        y = functional.linear(x.value, weight, bias)
        if self.adapter and (low_rank := self.adapter.low_rank(layer, weight, self.settings)):
            down, up = low_rank
            y, weight = y + x.value @ down.T @ up.T, weight + up @ down
        if self.is_scaled and role in self.names.scales:
            scale = self.weights.take(f"{block}.{self.names.scales[role]}", outputs)
            y, weight, bias = y * scale, weight * scale[:, None], bias * scale
        return Folded(y, weight, bias)

    def _camera_offsets(self) -> tuple[Tensor, schema.DomainOffsets | None]:
        """What the mean camera adds to the tokens, and the node's field."""
        offsets = torch.zeros_like(self.positions)
        name, axes = ("cv_embed", ()) if self.is_clip else (f"{self.names.prefix}sie_embed", (1,))
        if name not in self.weights.tensors or not self.settings.knows("camera_scale"):
            return offsets, None
        rows = self.settings["camera_scale"] * self.weights.take(name, None, *axes, self.shape.width).flatten(1)
        self.cameras = name_cameras(self.weights, self.settings, len(rows))
        offsets[: 1 if self.is_clip else None] = rows.mean(0)
        return offsets, {"weight": self.writer.tensor("cameras", rows), "class_token_only": self.is_clip}

    def tokens(self, images: Tensor) -> Map:
        shape, layer = self.shape, self.names.prefix + self.names.patches
        shape.grid(self.settings.form())
        weight = self.weights.take(f"{layer}.weight", shape.width, 3, shape.patch, shape.patch)
        bias = torch.zeros(shape.width) if self.is_clip else self.weights.take(f"{layer}.bias", shape.width)
        y = functional.conv2d(images, weight, bias, shape.stride).flatten(2).mT
        x = self.layer(
            "patches", partial(schema.Conv, stride=shape.stride), Map("image", images), Folded(y, weight, bias)
        )
        self.probes[x.node] = y.mean(1)

        offsets, cameras = self._camera_offsets()
        y = torch.cat([self.class_token.expand(len(y), 1, -1), y], dim=1) + self.positions + offsets
        class_token, positions = (
            self.writer.tensor(name, getattr(self, name)) for name in ("class_token", "positions")
        )
        x = self.node("tokens", schema.Tokens(class_token, positions, cameras), x.node, y)
        return self.norm("first_norm", x, f"{self.names.prefix}ln_pre") if self.is_clip else x

    def qkv(self, name: str, x: Map, block: str) -> Map:
        """The first half of a block, which treats each token by itself."""
        width, normed = self.shape.width, self.norm(f"{name}.norm1", x, f"{block}.{self.names.layers['norm1']}")
        roles = ["qkv"] if "qkv" in self.names.layers else list(HUB_QKV)
        ys, weights, biases = zip(
            *(self._linear(normed, block, it, 3 * width // len(roles)) for it in roles), strict=True
        )
        y, weight, bias = torch.cat(ys, dim=2), torch.cat(weights), torch.cat(biases)
        if self.is_small:
            # The engine divides scores by the root of a head's size, so the queries take the rest.
            y[..., :width] /= self.heads**0.5
            weight[:width] /= self.heads**0.5
        return self.layer(f"{name}.qkv", schema.Linear, normed, Folded(y, weight, bias))

    def mix(self, name: str, x: Map, qkv: Map, block: str, *, is_last: bool) -> Map:
        """The rest of a block. The last keeps only the class token."""
        size = self.shape.width // self.heads
        activation: schema.Activation = "quick_gelu" if self.is_clip else "gelu"
        queries, keys, values = qkv.value.unflatten(2, (3, self.heads, size)).permute(2, 0, 3, 1, 4)
        y = ((queries @ keys.mT / size**0.5).softmax(3) @ values).transpose(1, 2).flatten(2)
        head_size = None if size == HEAD_SIZE else size
        attended = self.node(f"{name}.attention", schema.Attention(self.heads, head_size), qkv.node, y)
        if is_last:
            x, attended = self.first_token(x), self.first_token(attended)

        def added(role: str, source: Map, residual: Map) -> Map:
            y, *pair = self._linear(source, block, role, self.shape.width)
            linear = partial(schema.Linear, residual=residual.node)
            return self.layer(f"{name}.{role}", linear, source, Folded(residual.value + y, *pair))

        x = added("proj", attended, x)
        normed = self.norm(f"{name}.norm2", x, f"{block}.{self.names.layers['norm2']}")
        y, *pair = self._linear(normed, block, "fc1", self.shape.hidden)
        folded = Folded(ACTIVATIONS[activation](y), *pair)
        return added("fc2", self.layer(f"{name}.fc1", partial(schema.Linear, activation=activation), normed, folded), x)

    def block(self, name: str, x: Map, block: str, *, is_last: bool = False) -> Map:
        return self.mix(name, x, self.qkv(name, x, block), block, is_last=is_last)
