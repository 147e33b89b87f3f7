"""A ViT as the engine's model file (docs/model-format.md), and back."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open

from .checkpoint import load_exactly, read_checkpoint
from .errors import InputError
from .export import PRECISIONS, GraphWriter, Json, is_model
from .variant import InputFormat
from .vit import ADAPTERS, HEAD_SIZE, Vit, VitShape


def _write_graph(writer: GraphWriter, network: Vit) -> None:
    shape = network.shape

    def layer(op: str, name: str, source: str, **fields: object) -> str:
        pair = writer.pair(name, network.get_parameter(f"{name}.weight"), network.get_parameter(f"{name}.bias"))
        return writer.node(name, op, source, **pair, **fields)

    x = layer("conv", "patches", "image", stride=shape.stride, padding=0)
    fields = {name: writer.tensor(name, network.get_parameter(name)) for name in ("class_token", "positions")}
    x = writer.node("tokens", "tokens", x, **fields)
    for index in range(shape.depth):
        block = f"blocks.{index}"
        qkv = layer("linear", f"{block}.qkv", layer("layer_norm", f"{block}.norm1", x, epsilon=shape.epsilon))
        attended = writer.node(f"{block}.attention", "attention", qkv, heads=shape.width // HEAD_SIZE)
        if index == shape.depth - 1:
            # From here on, nothing but the class token reaches the embedding.
            x, attended = (writer.node(f"{source}.class", "class_token", source) for source in (x, attended))
        x = layer("linear", f"{block}.proj", attended, residual=x)
        normed = layer("layer_norm", f"{block}.norm2", x, epsilon=shape.epsilon)
        x = layer("linear", f"{block}.fc2", layer("linear", f"{block}.fc1", normed, activation="gelu"), residual=x)
    writer.node("embedding", "embedding", layer("layer_norm", "norm", x, epsilon=shape.epsilon))


def _write_adapters(writer: GraphWriter, network: Vit) -> Json:
    adapters: Json = {}
    for name, linear in network.linears().items():
        for adapter, lora in linear.adapters.items():
            adapters.setdefault(name, {})[adapter] = {"scale": lora.scale} | {
                field: writer.tensor(f"{name}.adapters.{adapter}.{field}", value, writer.weight_type)
                for field, value in lora.named_parameters()
            }
    return adapters


def vit_metadata(shape: VitShape) -> dict[str, str]:
    """What lets `load_vit` rebuild the network."""
    return {"vit": json.dumps(asdict(shape))}


@torch.no_grad()
def write_vit(writer: GraphWriter, network: Vit) -> tuple[str, dict[str, str]]:
    """Returns the architecture's label, and the metadata that a ViT adds."""
    _write_graph(writer, network)
    extra = vit_metadata(network.shape)
    if adapters := _write_adapters(writer, network):
        extra["adapters"] = json.dumps(adapters, separators=(",", ":"))
    return network.shape.label, extra


def export_vit(network: Vit, path: Path, precision: str = "fp16") -> None:
    writer = GraphWriter(PRECISIONS[precision])
    architecture, extra = write_vit(writer, network)
    writer.save(path, architecture, network.form, [], **extra)


def stored_precision(path: Path) -> str:
    with safe_open(path, "pt") as file:
        return "fp32" if file.get_tensor("patches.weight").dtype == torch.float32 else "fp16"


def load_vit(path: Path) -> Vit:
    """The literal network, with the weights exactly as the file stores them. It is the engine's oracle too."""
    tensors, metadata = read_checkpoint(path)
    if not is_model(metadata) or "vit" not in metadata:
        raise InputError(
            f"{path}: not a model that `reid-train vit` wrote, or an imported ViT of that plain form, with heads of "
            f"{HEAD_SIZE}, GELU, one class token for its embedding and no camera embeddings"
        )
    network = Vit(VitShape(**json.loads(metadata["vit"])), InputFormat.from_json(metadata["input"]))
    for name, both in json.loads(metadata.get("adapters", "{}")).items():
        for adapter in ADAPTERS:
            network.linears()[name].add_adapter(adapter, len(tensors[both[adapter]["down"]]), both[adapter]["scale"])
    load_exactly(network, {name: value.float() for name, value in tensors.items()}, path)
    return network.eval()
