"""The oracle for the engine: an exported model file, run by the literal PyTorch layers."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from .cfd import DomainCounts
from .checkpoint import read_checkpoint, read_metadata
from .errors import InputError
from .export import FORMAT, FORMAT_VERSIONS, SOURCE_FIELDS, Json, is_model
from .images import read_input
from .reference_layers import LayerBuilder
from .variant import InputFormat
from .vit import AdaptedLinear, Block, Vit
from .vit_file import load_vit

PIXELS_AT_ONCE = 32 * 128 * 64
FP32_OPS = ("gem", "global_pool", "embedding")


class ExportedNetwork(nn.Module):
    def __init__(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        super().__init__()
        domains = json.loads(metadata["domains"])
        self.domain_names: list[str] = [domain["name"] for domain in domains]
        self.form = InputFormat.from_json(metadata["input"])
        self.nodes: list[Json] = json.loads(metadata["graph"])
        builder = LayerBuilder(tensors, [domain["trained"] for domain in domains])
        self.layers = nn.ModuleList(builder.layer(node) for node in self.nodes)
        self.activations = nn.ModuleList(builder.activation(node.get("activation")) for node in self.nodes)
        # Rounds the input and every feature map as an fp16 back end stores them. Pooled features stay fp32.
        self.round_to_fp16 = False

    def stored(self, x: Tensor) -> Tensor:
        return x.half().float() if self.round_to_fp16 else x

    def forward(self, images: Tensor, counts: DomainCounts = None) -> Tensor:
        """Unit embeddings of normalised NCHW images."""
        values = {"image": self.stored(images)}
        last_reader = {node.get(field): node["name"] for node in self.nodes for field in SOURCE_FIELDS}
        for node, layer, activation in zip(self.nodes, self.layers, self.activations, strict=True):
            source = values[node["input"]]
            if node["op"] == "cfd":
                x = layer(source, counts)[0]
            else:
                x = layer(source, counts) if node["op"] == "tokens" else layer(source)
            if node.get("residual"):
                x = x + values[node["residual"]]
            if node.get("second"):
                x = torch.cat([x, values[node["second"]]], dim=1)
            x = activation(x)
            values = {name: value for name, value in values.items() if last_reader.get(name) != node["name"]}
            values[node["name"]] = x if node["op"] in FP32_OPS else self.stored(x)
        return functional.normalize(x.flatten(1))

    def counts_for(self, domain: str | None, images: int) -> DomainCounts:
        """The `counts` that send a whole batch through one domain's row."""
        if domain is None:
            return None
        if domain not in self.domain_names:
            raise InputError(f"the model has no domain {domain!r}, only {self.domain_names}")
        return [images if name == domain else 0 for name in self.domain_names]


def load_exported(path: str | Path) -> ExportedNetwork:
    """The network of a model file, in eval mode, with the weights exactly as the file stores them."""
    tensors, metadata = read_checkpoint(Path(path))
    if not is_model(metadata):
        raise InputError(f"{path}: not a {FORMAT} file of version {' or '.join(FORMAT_VERSIONS)}")
    return ExportedNetwork(tensors, metadata).eval().requires_grad_(False)


def load_any(path: str | Path) -> ExportedNetwork | Vit:
    return load_vit(Path(path)) if "vit" in read_metadata(Path(path)) else load_exported(path)


def _round_layers_to_fp16(network: Vit) -> None:
    """Rounds what each layer reads and writes, as an fp16 back end stores it."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.LayerNorm | AdaptedLinear | Block):
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].half().float(), *inputs[1:]))
            layer.register_forward_hook(lambda _, __, output: output.half().float())


@torch.no_grad()
def embed_files(
    model_path: str | Path,
    image_paths: Sequence[str | Path],
    domain: str | None = None,
    round_to_fp16: bool = False,
) -> NDArray[np.float32]:
    """One unit embedding for each image, by the mean path unless a domain is named. A ViT runs frozen."""
    network = load_any(model_path)
    if isinstance(network, ExportedNetwork):
        network.round_to_fp16 = round_to_fp16
    elif domain is not None:
        raise InputError(f"the model has no domain {domain!r}, as a ViT has none")
    elif round_to_fp16:
        _round_layers_to_fp16(network)
    form = network.form
    batch = max(PIXELS_AT_ONCE // (form.height * form.width), 1)
    embeddings = []
    for start in range(0, len(image_paths), batch):
        images = read_input(image_paths[start : start + batch], form)
        counts = network.counts_for(domain, len(images)) if isinstance(network, ExportedNetwork) else None
        embeddings.append(network(images, counts))
    return torch.cat(embeddings).numpy()
