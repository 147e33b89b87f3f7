"""A ViT as the engine's model file (docs/model-format.md), and back."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open

from .checkpoint import load_exactly, read_checkpoint
from .errors import InputError
from .export import PRECISIONS, GraphWriter, Json, is_model
from .schema import Activation, Attention, ClassToken, Conv, Embedding, LayerNorm, Linear, Pair, Tokens
from .variant import InputFormat
from .vit import ADAPTERS, HEAD_SIZE, Vit, VitShape


def _write_graph(writer: GraphWriter, network: Vit) -> None:
    shape = network.shape

    def pair(name: str) -> Pair:
        return writer.pair(name, network.get_parameter(f"{name}.weight"), network.get_parameter(f"{name}.bias"))

    def linear(name: str, source: str, residual: str | None = None, activation: Activation | None = None) -> str:
        return writer.add(name, source, Linear(pair(name), residual, activation))

    def norm(name: str, source: str) -> str:
        return writer.add(name, source, LayerNorm(pair(name), shape.epsilon))

    x = writer.add("patches", "image", Conv(pair("patches"), shape.stride))
    class_token, positions = (writer.tensor(name, network.get_parameter(name)) for name in ("class_token", "positions"))
    x = writer.add("tokens", x, Tokens(class_token, positions))
    for index in range(shape.depth):
        block = f"blocks.{index}"
        qkv = linear(f"{block}.qkv", norm(f"{block}.norm1", x))
        attended = writer.add(f"{block}.attention", qkv, Attention(shape.width // HEAD_SIZE))
        if index == shape.depth - 1:
            # From here on, nothing but the class token reaches the embedding.
            x, attended = (writer.add(f"{source}.class", source, ClassToken()) for source in (x, attended))
        x = linear(f"{block}.proj", attended, residual=x)
        x = linear(f"{block}.fc2", linear(f"{block}.fc1", norm(f"{block}.norm2", x), activation="gelu"), residual=x)
    writer.add("embedding", norm("norm", x), Embedding())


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
