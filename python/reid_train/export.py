"""Writes a network as the engine's model file (docs/model-format.md)."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from . import schema
from .backbone import Ibn, ResidualBlock
from .cfd import Calibrated, CfdModule, Cin, Csbn, InstanceNorm, SpatialGate, Split, scale_and_shift
from .errors import InputError
from .files import write_whole
from .network import CfdNetwork
from .schema import SOURCE_FIELDS as SOURCE_FIELDS
from .schema import Activation, Pair
from .schema import Json as Json
from .variant import InputFormat

FORMAT = "reid-engine-model"
FORMAT_VERSIONS = ("1", "2")
PRECISIONS = {"fp16": torch.float16, "fp32": torch.float32}
ROW_FIELDS = {"weight": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}


def fold(weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """A convolution that includes the scale and shift after it. Those may cover only its last channels."""
    skipped = (len(weight) - len(scale), 0)
    scale = functional.pad(scale, skipped, value=1)
    return weight * scale.view(-1, 1, 1, 1), bias * scale + functional.pad(shift, skipped)


def is_model(metadata: dict[str, str]) -> bool:
    return metadata.get("format") == FORMAT and metadata.get("format_version") in FORMAT_VERSIONS


class GraphWriter:
    """Collects nodes and the tensors that they name."""

    def __init__(self, weight_type: torch.dtype) -> None:
        self.weight_type = weight_type
        self.nodes: list[Json] = []
        self.tensors: dict[str, Tensor] = {}

    def tensor(self, name: str, value: Tensor, stored_as: torch.dtype = torch.float32) -> str:
        stored = value.to("cpu", stored_as).clone(memory_format=torch.contiguous_format)
        if not stored.isfinite().all():
            advice = "; it needs --precision fp32" if value.isfinite().all() else ""
            raise InputError(f"tensor {name} is not finite as the model file would store it{advice}")
        self.tensors[name] = stored
        return name

    def pair(self, name: str, weight: Tensor, bias: Tensor) -> Pair:
        stored_as = self.weight_type if weight.ndim > 1 else torch.float32
        return {"weight": self.tensor(f"{name}.weight", weight, stored_as), "bias": self.tensor(f"{name}.bias", bias)}

    def folded_pair(self, name: str, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Pair:
        return self.pair(name, *fold(conv.weight, torch.zeros_like(conv.weight[:, 0, 0, 0]), *scale_and_shift(norm)))

    def node(self, name: str, op: str, source: str, **fields: Any) -> str:
        present = {key: value for key, value in fields.items() if value is not None}
        self.nodes.append({"name": name, "op": op, "input": source} | present)
        return name

    def add(self, name: str, source: str, operator: schema.Operator) -> str:
        return self.node(name, operator.op, source, **operator.fields())

    def conv(
        self,
        name: str,
        source: str,
        conv: nn.Conv2d,
        norm: nn.BatchNorm2d,
        residual: str | None = None,
        activation: Activation | None = None,
    ) -> str:
        pair = self.folded_pair(name, conv, norm)
        return self.add(
            name, source, schema.Conv(pair, conv.stride[0], int(conv.padding[0]), None, residual, activation)
        )

    def block(self, name: str, source: str, block: ResidualBlock) -> str:
        *inner, (last, last_norm) = block.branch()
        assert isinstance(last_norm, nn.BatchNorm2d)
        x = shortcut = source
        for number, (conv, norm) in enumerate(inner, start=1):
            if isinstance(norm, Ibn):
                x, half = self.conv(f"{name}.conv{number}", x, conv, norm.BN), f"{name}.bn{number}.IN"
                pair = self.pair(half, norm.IN.weight, norm.IN.bias)
                x = self.add(half, x, schema.InstanceNorm(pair, norm.IN.eps, activation="relu"))
            else:
                x = self.conv(f"{name}.conv{number}", x, conv, norm, activation="relu")
        if block.downsample is not None:
            projection, projection_norm = block.downsample
            assert isinstance(projection, nn.Conv2d) and isinstance(projection_norm, nn.BatchNorm2d)
            shortcut = self.conv(f"{name}.downsample", source, projection, projection_norm)
        return self.conv(f"{name}.conv{block.depth}", x, last, last_norm, residual=shortcut, activation="relu")

    def norm(self, name: str, norm: nn.Module) -> schema.Norm | None:
        statistics: schema.Statistics | schema.DomainStatistics
        if isinstance(norm, Csbn):
            weight, bias, mean, variance = (
                self.tensor(f"{name}.{field}", torch.stack([getattr(row, attribute) for row in norm.rows()]))
                for field, attribute in ROW_FIELDS.items()
            )
            statistics = {"kind": "domain", "weight": weight, "bias": bias, "mean": mean, "variance": variance}
        elif isinstance(norm, Cin | InstanceNorm):
            statistics = {"kind": "instance", **self.pair(name, norm.weight, norm.bias)}
        elif isinstance(norm, nn.BatchNorm2d):
            statistics = {"kind": "folded", **self.pair(name, *scale_and_shift(norm))}
        else:
            return None
        if not isinstance(norm, Calibrated):
            return {"statistics": statistics}
        return {
            "centre": self.tensor(f"{name}.centre", norm.centre),
            "gate": self.pair(f"{name}.gate", norm.gate_weight, norm.gate_bias),
            "statistics": statistics,
        }

    def split(self, name: str, split: Split) -> schema.Split:
        fields: schema.Split = {
            "fc1": self.pair(f"{name}.fc1", split.fc1.weight, split.fc1.bias),
            "fc2": self.pair(f"{name}.fc2", split.fc2.weight, split.fc2.bias),
        }
        if isinstance(split.spatial, SpatialGate):
            fields["spatial"] = self.folded_pair(f"{name}.spatial", split.spatial.conv, split.spatial.bn)
        return fields

    def cfd(self, name: str, source: str, module: CfdModule) -> str:
        csbn = self.norm(f"{name}.csbn", module.csbn)
        splits = [self.split(f"{name}.split{number}", split) for number, split in enumerate(module.splits(), start=1)]
        return self.add(name, source, schema.Cfd(csbn, splits, self.norm(f"{name}.cin", module.cin)))

    def network(self, network: CfdNetwork) -> None:
        activation: Activation | None = "relu" if network.backbone.stem_relu else None
        x = self.conv("conv1", "image", network.backbone.conv1, network.backbone.bn1, activation=activation)
        x = self.add("maxpool", x, schema.MaxPool(**network.backbone.max_pool.node_fields()))
        modules = network.cfd_modules()
        for index, stage in enumerate(network.backbone.stages()):
            for number, block in enumerate(stage):
                assert isinstance(block, ResidualBlock)
                x = self.block(f"layer{index + 1}.{number}", x, block)
            if index in modules:
                x = self.cfd(f"cfd.{index}", x, modules[index])
        x = self.add("pool", x, schema.Gem(self.tensor("pool.p", network.pool.p)))
        self.add("embedding", x, schema.Embedding(self.pair("neck", *scale_and_shift(network.neck))))

    def save(self, path: Path, architecture: str, form: InputFormat, domain_names: Sequence[str], **extra: str) -> None:
        metadata = {
            "format": FORMAT,
            "format_version": "2" if any(map(schema.needs_version_2, self.nodes)) else "1",
            "architecture": architecture,
            "input": json.dumps(asdict(form)),
            "domains": json.dumps([{"name": name, "trained": True} for name in domain_names]),
            "graph": json.dumps(self.nodes, separators=(",", ":")),
        }
        write_whole(path, safetensors.torch.save(self.tensors, metadata | extra))


@torch.no_grad()
def export(
    network: CfdNetwork, path: Path, form: InputFormat, domain_names: Sequence[str], precision: str = "fp16"
) -> None:
    variant = network.variant
    if not variant.has_domain_rows:
        domain_names = []
    elif len(set(domain_names)) != len(domain_names) or len(domain_names) != variant.domains or not all(domain_names):
        raise InputError(f"{variant.domains} domains need as many different names, not {list(domain_names)}")
    writer = GraphWriter(PRECISIONS[precision])
    writer.network(network)
    architecture = variant.arch if variant.stages else variant.arch.replace("cfd", "plain")
    writer.save(path, architecture, form, domain_names)
