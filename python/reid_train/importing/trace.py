"""Layers that do two things at once: run the checkpoint's own tensors literally, and write the folded graph."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import schema
from ..cfd import EPSILON, pixel_mean
from ..errors import InputError
from ..export import GraphWriter, fold
from ..network import GEM_FLOOR
from ..variant import MAX_POOLS
from .weights import Weights

CHANNEL_MULTIPLE = 8


class Map(NamedTuple):
    """A node of the graph, and what the literal forward pass has in its place."""

    node: str
    value: Tensor

    @property
    def channels(self) -> int:
        return self.value.shape[1]


class BatchNorm(NamedTuple):
    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor

    @classmethod
    def taken(cls, weights: Weights, layer: str, channels: int, fitting: str | None = None) -> "BatchNorm":
        fields = ("running_mean", "running_var", "weight", "bias")
        return cls(*(weights.take(f"{layer}.{field}", channels, fitting=fitting) for field in fields))

    def __call__(self, x: Tensor) -> Tensor:
        return functional.batch_norm(x, *self, eps=EPSILON)

    def folded(self) -> tuple[Tensor, Tensor]:
        scale = self.weight / torch.sqrt(self.variance + EPSILON)
        return scale, self.bias - scale * self.mean


class Trace:
    """Layers are named as in the checkpoint. Nodes are too, less `prefix`."""

    def __init__(self, weights: Weights, writer: GraphWriter, prefix: str) -> None:
        self.weights, self.writer, self.prefix = weights, writer, prefix
        # Each node's mean over pixels, in the literal pass.
        self.probes: dict[str, Tensor] = {}

    def _name(self, layer: str) -> str:
        return layer.removeprefix(self.prefix).replace("downsample.0", "downsample")

    def _node(self, layer: str, operator: schema.Operator, x: Map, y: Tensor) -> Map:
        name = self.writer.add(self._name(layer), x.node, operator)
        self.probes[name] = y.mean((2, 3))
        return Map(name, y)

    def _ending(
        self,
        layer: str,
        operator: schema.Conv | schema.InstanceNorm | schema.Gate,
        x: Map,
        y: Tensor,
        residual: Map | None,
        relu: bool,
    ) -> Map:
        """A node that may end in a sum and a ReLU."""
        if residual is not None:
            if residual.value.shape != y.shape:
                raise InputError(f"{self.weights.path}: the output of {layer} does not fit its shortcut")
            y, operator.residual = y + residual.value, residual.node
        if relu:
            y, operator.activation = y.relu(), "relu"
        return self._node(layer, operator, x, y)

    def _pair(self, layer: str, weight: Tensor, bias: Tensor) -> schema.Pair:
        return self.writer.pair(self._name(layer), weight, bias)

    def conv(
        self,
        x: Map,
        layer: str,
        norm: str | None,
        kernel: int = 1,
        stride: int = 1,
        *,
        depthwise: bool = False,
        groups: int = 1,
        bias: bool = False,
        linear: bool = False,
        skipped: int = 0,
        residual: Map | None = None,
        relu: bool = False,
    ) -> Map:
        """A convolution, and a batch norm on all but its first `skipped` channels. A `linear` weight is 2-D."""
        name, groups = f"{layer}.weight", x.channels if depthwise else groups
        shape = (x.channels if depthwise else None, x.channels // groups, kernel, kernel)
        weight = self.weights.take(name, *shape[: 2 if linear else 4], fitting=x.node).reshape(-1, *shape[1:])
        offset = self.weights.take(f"{layer}.bias", len(weight), fitting=name) if bias else torch.zeros(len(weight))
        if x.channels % groups or len(weight) % groups:
            raise InputError(f"{self.weights.path}: tensor {name} does not make {groups} equal groups")
        if len(weight) % CHANNEL_MULTIPLE:
            raise InputError(f"{self.weights.path}: tensor {name} has {len(weight)} outputs, not a multiple of 8")
        y = functional.conv2d(x.value, weight, offset, stride, kernel // 2, groups=groups)
        if norm is not None:
            batch_norm = BatchNorm.taken(self.weights, norm, len(weight) - skipped, name)
            y[:, skipped:] = batch_norm(y[:, skipped:])
            weight, offset = fold(weight, offset, *batch_norm.folded())
        conv = schema.Conv(self._pair(layer, weight, offset), stride, kernel // 2, groups if groups > 1 else None)
        return self._ending(layer, conv, x, y, residual, relu)

    def instance_norm(
        self, x: Map, layer: str, channels: int | None = None, residual: Map | None = None, relu: bool = True
    ) -> Map:
        """On the first `channels`, or on all."""
        weight, bias = self.weights.pair(layer, channels or x.channels, x.node)
        y = x.value.clone()
        y[:, :channels] = functional.instance_norm(y[:, :channels], weight=weight, bias=bias, eps=EPSILON)
        pair = self._pair(layer, weight, bias)
        return self._ending(layer, schema.InstanceNorm(pair, EPSILON), x, y, residual, relu)

    def max_pool(self, x: Map, kind: str = "padded") -> Map:
        pool = MAX_POOLS[kind]
        return self._node("maxpool", schema.MaxPool(**pool.node_fields()), x, pool(x.value))

    def halve(self, x: Map, name: str) -> Map:
        return self._node(name, schema.AveragePool(kernel=2, stride=2, padding=0), x, functional.avg_pool2d(x.value, 2))

    def gate(self, x: Map, layer: str, name: str, residual: Map | None, relu: bool = False) -> Map:
        """Squeeze and excitation, by two convolutions or two linears with no bias. Nodes may share one's tensors."""
        y, fields, is_linear = x.value.mean((2, 3)), {}, self.weights.has(rf"{layer}\.fc\.")
        for part, index, outputs, activation in (("fc1", 0, None, torch.relu), ("fc2", 2, x.channels, torch.sigmoid)):
            if is_linear:
                weight = self.weights.take(f"{layer}.fc.{index}.weight", outputs, y.shape[1], fitting=x.node)
                bias = torch.zeros(len(weight))
            else:
                weight = self.weights.take(f"{layer}.{part}.weight", outputs, y.shape[1], 1, 1, fitting=x.node).flatten(
                    1
                )
                bias = self.weights.take(f"{layer}.{part}.bias", len(weight), fitting=f"{layer}.{part}.weight")
            y = activation(functional.linear(y, weight, bias))
            fields[part] = self._pair(f"{layer}.{part}", weight, bias)
        return self._ending(
            name, schema.Gate(fields["fc1"], fields["fc2"]), x, x.value * y[:, :, None, None], residual, relu
        )

    def non_local(self, x: Map, layer: str) -> Map:
        """fast-reid's block: x + BN(W y), where yᵢ = Σⱼ (θᵢ·φⱼ) gⱼ / pixels."""
        inner = len(self.weights.take(first := f"{layer}.theta.weight", None, x.channels, 1, 1))
        parts = [f"{layer}.{part}" for part in ("theta", "phi", "g")]
        kernels = [self.weights.take(f"{part}.weight", inner, x.channels, 1, 1, fitting=first) for part in parts]
        biases = [self.weights.take(f"{part}.bias", inner, fitting=first) for part in parts]
        out_weight = self.weights.take(f"{layer}.W.0.weight", x.channels, inner, 1, 1, fitting=first)
        out_bias = self.weights.take(f"{layer}.W.0.bias", x.channels)
        norm = BatchNorm.taken(self.weights, f"{layer}.W.1", x.channels)

        projected = [functional.conv2d(x.value, *pair) for pair in zip(kernels, biases, strict=True)]
        theta, phi, g = (part.flatten(2) for part in projected)
        y = (g @ (theta.mT @ phi / theta.shape[2]).mT).view_as(projected[0])
        output = norm(functional.conv2d(y, out_weight, out_bias))

        def padded(values: list[Tensor], axis: int) -> Tensor:
            """Joins the values, each made up with zeros to a width that the engine runs."""
            margins = (0, 0) * (values[0].ndim - axis - 1) + (0, -inner % CHANNEL_MULTIPLE)
            return torch.cat([functional.pad(value, margins) for value in values], axis)

        pair = self._pair(f"{layer}.inputs", padded(kernels, 0), padded(biases, 0))
        mixed = self._node(f"{layer}.inputs", schema.Conv(pair), x, padded(projected, 1))
        mixed = self._node(layer, schema.NonLocal(), mixed, padded([y], 1))
        pair = self._pair(f"{layer}.W", *fold(padded([out_weight], 1), out_bias, *norm.folded()))
        return self._ending(f"{layer}.W", schema.Conv(pair), mixed, output, x, False)

    def average(self, x: Map) -> Map:
        return self._node("pool", schema.GlobalPool("mean"), x, pixel_mean(x.value))

    def gem(self, x: Map, p: float) -> Map:
        y = pixel_mean(x.value.clamp(min=GEM_FLOOR) ** p) ** (1 / p)
        return self._node("pool", schema.Gem(self.writer.tensor("pool.p", torch.tensor([p]))), x, y)

    def embedding(self, x: Map, neck: BatchNorm | None = None) -> None:
        if neck is None:
            self._node("embedding", schema.Embedding(), x, x.value)
        else:
            self._node("embedding", schema.Embedding(self._pair("neck", *neck.folded())), x, neck(x.value))
