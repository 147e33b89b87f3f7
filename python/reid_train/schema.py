"""The nodes of a model's graph (docs/model-format.md). Strings are names of tensors or of other nodes.

Fields are written in the order that they have here. A fingerprint hashes that text, so the order must stay.
"""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, NotRequired, TypedDict

from .vit import LARGE_PATCH

Json = dict[str, Any]
Activation = Literal["relu", "gelu", "quick_gelu"]

SOURCE_FIELDS = ("input", "residual", "second")
VERSION_2_FIELDS = {"dilation", "across_channels", "hidden_activation", "hard", "prefix", "domain_offsets", "head_size"}


class Pair(TypedDict):
    weight: str
    bias: str


class Statistics(Pair):
    kind: Literal["instance", "folded"]


class DomainStatistics(Pair):
    kind: Literal["domain"]
    mean: str
    variance: str


class Norm(TypedDict):
    centre: NotRequired[str]
    gate: NotRequired[Pair]
    statistics: Statistics | DomainStatistics


class Split(TypedDict):
    fc1: Pair
    fc2: Pair
    spatial: NotRequired[Pair]


class DomainOffsets(TypedDict):
    weight: str
    class_token_only: bool


@dataclass
class Operator:
    op: ClassVar[str]

    def fields(self) -> Json:
        """As the file has them: a `pair`'s weight and bias stand among the others."""
        fields = asdict(self)
        return {**fields.pop("pair", {}), **fields}


@dataclass
class Conv(Operator):
    op = "conv"
    pair: Pair
    stride: int = 1
    padding: int = 0
    groups: int | None = None
    residual: str | None = None
    activation: Activation | None = None


@dataclass
class Linear(Operator):
    op = "linear"
    pair: Pair
    residual: str | None = None
    activation: Activation | None = None


@dataclass
class InstanceNorm(Operator):
    op = "instance_norm"
    pair: Pair
    epsilon: float
    residual: str | None = None
    activation: Activation | None = None


@dataclass
class LayerNorm(Operator):
    op = "layer_norm"
    pair: Pair
    epsilon: float


@dataclass
class Gate(Operator):
    op = "gate"
    fc1: Pair
    fc2: Pair
    residual: str | None = None
    activation: Activation | None = None


@dataclass
class MaxPool(Operator):
    op = "max_pool"
    kernel: int
    stride: int
    padding: int
    ceil: bool | None = None


@dataclass
class AveragePool(Operator):
    op = "average_pool"
    kernel: int
    stride: int
    padding: int


@dataclass
class GlobalPool(Operator):
    op = "global_pool"
    kind: Literal["mean", "max"]


@dataclass
class Gem(Operator):
    op = "gem"
    p: str


@dataclass
class Cfd(Operator):
    op = "cfd"
    csbn: Norm | None
    splits: list[Split]
    cin: Norm | None


@dataclass
class NonLocal(Operator):
    op = "non_local"


@dataclass
class Concat(Operator):
    op = "concat"
    second: str


@dataclass
class Tokens(Operator):
    op = "tokens"
    class_token: str
    positions: str
    domain_offsets: DomainOffsets | None = None


@dataclass
class Attention(Operator):
    op = "attention"
    heads: int
    head_size: int | None = None


@dataclass
class ClassToken(Operator):
    op = "class_token"


@dataclass
class Select(Operator):
    op = "select"
    tokens: list[int]


@dataclass
class Embedding(Operator):
    op = "embedding"
    neck: Pair | None = None


def needs_version_2(node: Json) -> bool:
    op, is_dense = node["op"], node["op"] == "linear" or (node["op"] == "conv" and node.get("groups", 1) == 1)
    first_activations = () if op == "gate" else ("relu", "gelu") if is_dense else ("relu",)
    return (
        op in ("context_gate", "select")
        or not VERSION_2_FIELDS.isdisjoint(node)
        or node.get("activation") not in (None, *first_activations)
        or not isinstance(node.get("padding", 0), int)
        or node.get("stride") == LARGE_PATCH
        or (op, node["input"]) == ("instance_norm", "image")
        or (op == "tokens" and "class_token" not in node)
    )
