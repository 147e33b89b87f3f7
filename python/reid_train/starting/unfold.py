"""Starts a trainable ResNet from an imported model, whose batch norms are folded."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backbone import ResNet
from ..cfd import EPSILON, scale_and_shift
from ..checkpoint import load_exactly, read_checkpoint, read_metadata
from ..errors import InputError
from ..export import Json
from ..variant import MAX_POOLS, InputFormat, MaxPool

DEPTHS = {"cfd-r18": 8, "cfd-r50": 16}


def is_model(path: Path | None) -> bool:
    return path is not None and "graph" in read_metadata(path)


def _nodes(metadata: dict[str, str]) -> dict[str, Json]:
    return {node["name"]: node for node in json.loads(metadata["graph"])}


def model_structure(path: Path) -> tuple[dict[str, Any], InputFormat]:
    """The fields of a Variant that the model decides, and its input."""
    tensors, metadata = read_checkpoint(path)
    nodes = _nodes(metadata)
    arch = "cfd-r50" if "layer1.0.conv3" in nodes else "cfd-r18"
    blocks = {name.rpartition(".")[0] for name in nodes if name.startswith("layer") and name.endswith(".conv1")}
    foreign = "bn1" in nodes or any(node["op"] in ("cfd", "gate") or "groups" in node for node in nodes.values())
    pools = [
        name for name, pool in MAX_POOLS.items() if "maxpool" in nodes and pool == MaxPool.of_node(nodes["maxpool"])
    ]
    if foreign or len(blocks) != DEPTHS[arch] or "conv1" not in nodes or not pools:
        raise InputError(
            f"{path}: this is {metadata.get('architecture')}; a backbone is a ResNet-18 or ResNet-50 from "
            "`reid-train import`, plain or IBN-a"
        )
    fields = {
        "arch": arch,
        "width": len(tensors[nodes["conv1"]["weight"]]),
        "stem": "relu" if nodes["conv1"].get("activation") else "linear",
        "max_pool": pools[0],
        "ibn": "layer1.0.bn1.IN" in nodes,
    }
    return fields, InputFormat.from_json(metadata["input"])


def _fit_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
    """Gives a batch norm its input's statistics, and a weight and bias that keep what it computes."""
    assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
    scale, shift = scale_and_shift(norm)
    norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
    norm.running_var.copy_(inputs[0].var((0, 2, 3), correction=0))
    norm.weight.copy_(scale * torch.sqrt(norm.running_var + EPSILON))
    norm.bias.copy_(shift + scale * norm.running_mean)


@torch.no_grad()
def unfold(backbone: ResNet, path: Path, images: Tensor, deviation: float) -> None:
    """Splits each convolution into filters of this deviation and a batch norm, which on `images` undo the split.

    The backbone then computes what the model does, in training mode too.
    """
    stored, metadata = read_checkpoint(path)
    nodes, tensors = _nodes(metadata), {}
    names = {module: name for name, module in backbone.named_modules()}
    for conv, norm in backbone.convs_and_norms():
        node = nodes.get(names[conv].replace("downsample.0", "downsample"))
        if node is None:
            continue  # reported below
        weight, bias = stored[node["weight"]].float(), stored[node["bias"]].float()
        skipped = max(len(weight) - norm.num_features, 0)  # IBN's first half
        scale = (weight.square().mean((1, 2, 3)).sqrt() / deviation).clamp(min=1e-12)
        scale[:skipped] = 1
        tensors[f"{names[conv]}.weight"] = weight / scale.view(-1, 1, 1, 1)
        identity = {"running_mean": torch.zeros_like(bias), "running_var": torch.full_like(bias, 1 - EPSILON)}
        for field, value in (identity | {"weight": scale, "bias": bias}).items():
            tensors[f"{names[norm]}.{field}"] = value[skipped:]
    tensors |= {name: value.float() for name, value in stored.items() if ".IN." in name}
    load_exactly(backbone, tensors, path)
    if left_out := sum(node["op"] == "non_local" for node in nodes.values()):
        print(f"{path}: its {left_out} non-local blocks are left out, as CFD has none", file=sys.stderr)

    hooks = [norm.register_forward_pre_hook(_fit_statistics) for _, norm in backbone.convs_and_norms()]
    nn.Sequential(*backbone.stages())(backbone.eval().stem(images))
    for hook in hooks:
        hook.remove()
