"""A whole ViT: its blocks, and the way that each family makes an embedding of them."""

import torch
from torch import Tensor

from .. import schema
from ..errors import InputError
from ..vit import HEAD_SIZE
from ..vit_file import vit_metadata
from .resnet import fast_reid_neck
from .trace import BatchNorm, Map
from .vit import PASS, Folded, VitTrace

JIGSAW_PARTS = 4


def _neck(vit: VitTrace, layer: str, channels: int) -> BatchNorm | None:
    """The batch norm, if the embedding is taken after it."""
    is_after = vit.settings["feature"] == "after-neck"
    neck = BatchNorm.taken(vit.weights, layer, channels) if is_after or vit.weights.has(rf"{layer}\.") else None
    return neck if is_after else None


def _project(vit: VitTrace, x: Map, weight: Tensor) -> Map:
    return vit.layer("projection", schema.Linear, x, Folded(x.value @ weight.T, weight, torch.zeros(len(weight))))


def _embed(vit: VitTrace, parts: list[tuple[Map, str, float]]) -> None:
    """Joins some tokens, each after its neck and times its factor."""
    values, lines = [], []
    for part, layer, factor in parts:
        channels = part.value.shape[2]
        neck = _neck(vit, layer, channels)
        values.append(factor * (neck(part.value.mT).mT if neck else part.value))
        lines.append(factor * torch.stack(neck.folded() if neck else (torch.ones(channels), torch.zeros(channels))))
    x = parts[0][0]
    for index, (part, _, _) in enumerate(parts[1:], start=1):
        x = vit.node(f"joined.{index}", schema.Concat(part.node), x.node, torch.cat([x.value, part.value], dim=2))
    scale, shift = torch.cat(lines, dim=1)
    vit.node("embedding", schema.Embedding(vit.writer.pair("neck", scale, shift)), x.node, torch.cat(values, dim=2))


def _jigsaw_parts(vit: VitTrace, patches: int) -> list[list[int]]:
    """The tokens of each local feature: the class token, and a run of the patches once they are rotated and dealt."""
    shift, groups = vit.settings["jigsaw_shift"], vit.settings["jigsaw_groups"]
    order = [*range(shift, patches + 1), *range(1, shift)]
    order += order[-2:-1] if patches % groups else []
    if shift > patches or len(order) % groups:
        raise InputError(
            f"{vit.weights.path}: its {patches} patches cannot be shifted by {shift} and dealt into {groups} groups"
        )
    dealt, length = torch.tensor(order).view(groups, -1).T.flatten().tolist(), patches // JIGSAW_PARTS
    return [[0, *dealt[part * length : (part + 1) * length]] for part in range(JIGSAW_PARTS)]


def _jigsaw(vit: VitTrace, x: Map) -> None:
    """TransReID's JPM. Two copies of the last block and norm stand in for them."""
    vit.weights.pass_over(f"{vit.names.block(vit.shape.depth - 1)}.", f"{vit.names.prefix}norm.")
    parts = [(vit.norm("global.norm", vit.block("global", x, "b1.0", is_last=True), "b1.1"), "bottleneck", 1.0)]
    qkv = vit.qkv("local", x, "b2.0")
    for number, tokens in enumerate(_jigsaw_parts(vit, x.value.shape[1] - 1), start=1):
        name = f"part{number}{PASS}local"
        mixed = vit.mix(name, x, vit.select(f"{name}.qkv", qkv, tokens), "b2.0", is_last=True)
        parts.append((vit.norm(f"{name}.norm", mixed, "b2.1"), f"bottleneck_{number}", 1 / JIGSAW_PARTS))
    _embed(vit, parts)


def trace_vit(vit: VitTrace, images: Tensor) -> tuple[str, dict[str, str]]:
    """Returns the network's name, and the metadata that lets training go on from it, if it has the form for that."""
    names, shape, preset = vit.names, vit.shape, vit.settings.preset
    x, last, norm = vit.tokens(images), shape.depth - 1, names.prefix + names.last_norm
    label = shape.label + "-sie" * bool(vit.cameras)
    for index in range(last):
        x = vit.block(f"blocks.{index}", x, names.block(index))
    if preset == "transreid" and vit.weights.has(r"b[12]\."):
        _jigsaw(vit, x)
        return f"{label}-jpm", {}
    x = vit.block(f"blocks.{last}", x, names.block(last), is_last=True)
    if vit.is_clip:
        x, matrix = vit.norm("norm", x, norm), vit.weights.take(f"{names.prefix}proj", shape.width, None)
        _embed(vit, [(x, "bottleneck", 1.0), (_project(vit, x, matrix.T), "bottleneck_proj", 1.0)])
        return f"clip-{label}", {}
    reduction, neck = fast_reid_neck(vit.weights) if preset == "fast-reid-vit" else (None, "bottleneck")
    if reduction:
        weight = vit.weights.take(f"{reduction}.weight", None, shape.width, 1, 1).flatten(1)
        _embed(vit, [(_project(vit, vit.norm("norm", x, norm), weight), neck, 1.0)])
        return label, {}
    x = vit.norm("norm", x, norm, _neck(vit, neck, shape.width) if vit.settings.knows("feature") else None)
    vit.node("embedding", schema.Embedding(), x.node, x.value)
    return label, vit_metadata(shape) if vit.heads * HEAD_SIZE == shape.width and not vit.cameras else {}
