"""The literal PyTorch layer for each node of a model file. Tokens are the pixels of an NCHW map, in row order."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from .cfd import CfdModule, Cin, Csbn, DomainCounts, InstanceNorm, Split, per_channel, pixel_mean, pixel_variance
from .errors import InputError
from .export import ROW_FIELDS, Json
from .network import Gem
from .vit import quick_gelu

Layer = TypeVar("Layer", bound=nn.Module)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": quick_gelu,
    "silu": functional.silu,
    "relu6": functional.relu6,
    "hard_swish": functional.hardswish,
}


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Affine(nn.Module):
    """A batch norm after folding."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        return per_channel(self.weight) * x + per_channel(self.bias)


class FoldedSpatialGate(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.conv(torch.cat([x.amax(1, keepdim=True), x.mean(1, keepdim=True)], dim=1)))


class LeadingInstanceNorm(nn.Module):
    """An instance norm of the first channels, followed by the others unchanged."""

    def __init__(self, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight, self.bias, self.epsilon = nn.Parameter(weight), nn.Parameter(bias), epsilon

    def forward(self, x: Tensor) -> Tensor:
        first, others = x[:, : len(self.weight)], x[:, len(self.weight) :]
        standard = (first - pixel_mean(first)) / torch.sqrt(pixel_variance(first) + self.epsilon)
        return torch.cat([per_channel(self.weight) * standard + per_channel(self.bias), others], dim=1)


class Gate(nn.Module):
    """`factors` turns the channels' means, as a map of one pixel, into what multiplies each channel."""

    def __init__(self, *factors: nn.Module) -> None:
        super().__init__()
        self.factors = nn.Sequential(*factors)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors(pixel_mean(x))


class PixelGem(Gem):
    """GeM as a map of one pixel, which a convolution can read."""

    def forward(self, x: Tensor) -> Tensor:
        return per_channel(super().forward(x))


class NonLocal(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        theta, phi, g = x.flatten(2).chunk(3, dim=1)
        return (g @ (theta.mT @ phi / theta.shape[2]).mT).unflatten(2, x.shape[2:])


class ByToken(nn.Module):
    """Runs a layer that takes [images, tokens, channels]."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


def attend(x: Tensor, heads: int) -> Tensor:
    queries, keys, values = x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


class Tokens(nn.Module):
    """`domain_offsets` is [1 + domains, tokens, channels], with the mean path first."""

    def __init__(self, leading: Tensor, positions: Tensor, domain_offsets: Tensor | None) -> None:
        super().__init__()
        self.leading, self.positions = nn.Parameter(leading), nn.Parameter(positions)
        self.domain_offsets = None if domain_offsets is None else nn.Parameter(domain_offsets)

    def forward(self, x: Tensor, counts: DomainCounts) -> Tensor:
        x = torch.cat([self.leading.expand(x.shape[0], -1, -1), x.flatten(2).mT], dim=1) + self.positions
        if self.domain_offsets is not None:
            rows = [0] if counts is None else [1 + row for row, count in enumerate(counts) for _ in range(count)]
            x = x + self.domain_offsets[rows]
        return x.mT[..., None]


def _padded(padding: int | list[int], fill: float, make: Callable[[int], nn.Module]) -> nn.Module:
    """PyTorch's layers pad evenly, so other padding is a layer before them."""
    if isinstance(padding, int):
        return make(padding)
    top, left, bottom, right = padding
    return nn.Sequential(nn.ConstantPad2d((left, right, top, bottom), fill), make(0))


class LayerBuilder:
    """Makes the layer for a node, holding the file's tensors in fp32."""

    def __init__(self, tensors: dict[str, Tensor], trained: list[bool]) -> None:
        self.tensors = {name: value.float() for name, value in tensors.items()}
        self.trained = trained

    def pair(self, fields: Json) -> tuple[nn.Parameter, nn.Parameter]:
        return nn.Parameter(self.tensors[fields["weight"]]), nn.Parameter(self.tensors[fields["bias"]])

    def conv(self, fields: Json, stride: int, padding: int) -> nn.Conv2d:
        outputs, inputs, height, width = self.tensors[fields["weight"]].shape
        groups, dilation = fields.get("groups") or 1, fields.get("dilation") or 1
        conv = nn.Conv2d(inputs * groups, outputs, (height, width), stride, padding, dilation, groups, device="meta")
        return self.holding(conv, fields)

    def holding(self, layer: Layer, fields: Json) -> Layer:
        layer.weight, layer.bias = self.pair(fields)
        return layer

    def linear(self, fields: Json) -> nn.Module:
        outputs, inputs = self.tensors[fields["weight"]].shape
        return ByToken(self.holding(nn.Linear(inputs, outputs, device="meta"), fields))

    def group_norm(self, fields: Json, groups: int) -> nn.Module:
        return self.holding(nn.GroupNorm(groups, len(self.tensors[fields["bias"]]), fields["epsilon"]), fields)

    def activation(self, stored: str | Json | None) -> nn.Module:
        match stored:
            case None:
                return nn.Identity()
            case str() if stored in ACTIVATIONS:
                return Apply(ACTIVATIONS[stored])
            case {"leaky_relu": slope}:
                return nn.LeakyReLU(float(slope))
            case {"elu": alpha}:
                return nn.ELU(float(alpha))
            case {"prelu": slopes}:
                layer = nn.PReLU()
                layer.weight = nn.Parameter(self.tensors[slopes])
                return layer
        raise InputError(f"the activation {stored!r} is unknown")

    def tokens(self, node: Json) -> Tokens:
        positions, name = self.tensors[node["positions"]], node.get("class_token") or node.get("prefix")
        leading = torch.atleast_2d(self.tensors[name]) if name else positions[:0]
        if not (fields := node.get("domain_offsets")):
            return Tokens(leading, positions, None)
        stored = self.tensors[fields["weight"]]
        rows = stored.mean(0).repeat(1 + len(self.trained), 1)
        rows[torch.tensor([False, *self.trained])] = stored
        reached = torch.arange(len(positions)) < (1 if fields["class_token_only"] else len(positions))
        return Tokens(leading, positions, rows[:, None] * reached[:, None])

    def norm(self, fields: Json | None) -> nn.Module:
        if fields is None:
            return nn.Identity()
        statistics = fields["statistics"]
        channels = self.tensors[statistics["weight"]].shape[-1]
        norm: Csbn | Cin | InstanceNorm
        match statistics["kind"], bool(fields.get("centre")), bool(fields.get("gate")):
            case "folded", False, False:
                return Affine(*self.pair(statistics))
            case "instance", centred, gated if centred == gated:
                norm = Cin(channels) if gated else InstanceNorm(channels)
                norm.weight, norm.bias = self.pair(statistics)
            case "domain", True, True:
                norm = Csbn(channels, len(self.trained))
                norm.trained = self.trained
                for index, row in enumerate(norm.rows()):
                    for field, attribute in ROW_FIELDS.items():
                        getattr(row, attribute).data = self.tensors[statistics[field]][index].clone()
            case _:
                raise InputError(f"the norm that holds {statistics['weight']} is none of the paper's variants")
        if not isinstance(norm, InstanceNorm):
            norm.centre = nn.Parameter(self.tensors[fields["centre"]])
            norm.gate_weight, norm.gate_bias = self.pair(fields["gate"])
        return norm

    def split(self, fields: Json) -> Split:
        split = Split(len(self.tensors[fields["fc2"]["bias"]]), spatial=False)
        split.fc1.weight, split.fc1.bias = self.pair(fields["fc1"])
        split.fc2.weight, split.fc2.bias = self.pair(fields["fc2"])
        if fields.get("spatial"):
            split.spatial = FoldedSpatialGate(self.conv(fields["spatial"], stride=1, padding=3))
        return split

    def layer(self, node: Json) -> nn.Module:
        match node["op"]:
            case "conv":
                return _padded(node["padding"], 0, partial(self.conv, node, node["stride"]))
            case "max_pool":
                ceil = bool(node.get("ceil"))
                return _padded(
                    node["padding"], -torch.inf, partial(nn.MaxPool2d, node["kernel"], node["stride"], ceil_mode=ceil)
                )
            case "average_pool":
                return _padded(node["padding"], 0, partial(nn.AvgPool2d, node["kernel"], node["stride"]))
            case "global_pool":
                return nn.AdaptiveAvgPool2d(1) if node["kind"] == "mean" else nn.AdaptiveMaxPool2d(1)
            case "affine":
                return Affine(*self.pair(node))
            case "instance_norm" if node.get("across_channels"):
                return self.group_norm(node, 1)
            case "instance_norm":
                return LeadingInstanceNorm(*self.pair(node), node["epsilon"])
            case "gate":
                hidden = self.activation(node.get("hidden_activation") or "relu")
                opening = nn.Hardsigmoid() if node.get("hard") else nn.Sigmoid()
                return Gate(self.linear(node["fc1"]), hidden, self.linear(node["fc2"]), opening)
            case "context_gate":
                return Gate(self.group_norm(node, node["groups"]), nn.Sigmoid())
            case "non_local":
                return NonLocal()
            case "concat":
                return nn.Identity()
            case "cfd":
                splits = [self.split(fields) for fields in node["splits"]]
                return CfdModule(self.norm(node.get("csbn")), splits, self.norm(node.get("cin")))
            case "gem":
                pool = PixelGem()
                pool.p = nn.Parameter(self.tensors[node["p"]])
                return pool
            case "tokens":
                return self.tokens(node)
            case "linear":
                return self.linear(node)
            case "layer_norm":
                return ByToken(self.holding(nn.LayerNorm(len(self.tensors[node["bias"]]), node["epsilon"]), node))
            case "attention":
                return ByToken(Apply(partial(attend, heads=node["heads"])))
            case "class_token" | "select":
                return Apply(lambda x: x.flatten(2)[:, :, node.get("tokens", [0]), None])
            case "embedding":
                return Affine(*self.pair(node["neck"])) if node.get("neck") else nn.Identity()
        raise InputError(f"node {node['name']} has the unknown op {node['op']!r}")
