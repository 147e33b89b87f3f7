"""What is timed: a model file and pictures for the engine, and the same network and input for its peers."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ..engine import CPU_PARITY_BOUND, CUDA_PARITY_BOUND, run_engine
from ..errors import InputError
from ..export import export
from ..figures import draw_people
from ..images import normalise, resized_pixels, unit_range
from ..reference import ExportedNetwork, load_any
from ..untrained import untrained_network
from ..variant import InputFormat, Variant
from ..vit import VIT_INPUT, Vit, VitShape
from ..vit_file import export_vit

RANDOM_MODELS = ("cfd-r50", "vit-b", "saner-vit-b")
# Larger batches repeat them.
PICTURES = 4
# The fewest that `reid-engine quantize` takes.
CALIBRATION_PICTURES = 100


class RoutedVit(nn.Module):
    """SANER with no branch and no trip to the host, so that it compiles to one graph."""

    prototype: Tensor

    def __init__(self, network: Vit, prototype: Tensor, threshold: float) -> None:
        super().__init__()
        self.network, self.threshold = network, threshold
        self.register_buffer("prototype", prototype)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.network.trunk(images)
        frozen = functional.normalize(self.network.feature(tokens, None).float())
        is_forgotten = (frozen * self.prototype).sum(1) > self.threshold
        return functional.normalize(self.network.feature(tokens, is_forgotten[:, None, None]).float())


@dataclass(frozen=True)
class Subject:
    model: Path
    # The pictures, and a policy if the model needs one.
    engine_arguments: list[str | Path]
    network: nn.Module
    images: Tensor
    # fp32 PyTorch's embeddings, and how far the engine's may lie from them.
    expected: Tensor
    bound: float
    # In a race in 8 bits, the pictures that ranges are measured on.
    calibration: Tensor | None = None

    @property
    def precision(self) -> str:
        return "float" if self.calibration is None else "int8"


def repeated(rows: Tensor, batch: int) -> Tensor:
    return rows[torch.arange(batch) % len(rows)]


def write_random_model(name: str, path: Path) -> Path:
    torch.manual_seed(0)
    if name == "cfd-r50":
        variant, form = Variant(), InputFormat()
        domains = [f"domain{index}" for index in range(variant.domains)]
        export(untrained_network(variant, form, backbone=None, seed=0), path, form, domains, "fp16")
        return path
    network = Vit(VitShape(), VIT_INPUT)
    if name == "saner-vit-b":
        network.add_adapters(first_block=0, attention_rank=4, mlp_rank=8, alpha=32, shared=False)
        for parameter_name, parameter in network.named_parameters():
            if parameter_name.endswith(".up"):
                parameter.data.normal_(std=0.015)
    export_vit(network, path)
    return path


def _draw(count: int, seed: int, form: InputFormat, folder: Path) -> tuple[list[Path], Tensor]:
    """Figures as files for the engine, and as its peers' input."""
    pixels = torch.stack([resized_pixels(view, form) for [view] in draw_people(count, 1, seed=seed)])
    pictures = [folder / f"{seed}-{index}.png" for index in range(count)]
    for picture, levels in zip(pictures, pixels, strict=True):
        Image.fromarray(levels.numpy()).save(picture)
    return pictures, normalise(unit_range(pixels), form)


def is_quantised(engine: str, model: Path) -> bool:
    return json.loads(run_engine(engine, "info", model, "--json")).get("int8_layers") is not None


def in_8_bits(engine: str, subject: Subject, scratch: Path) -> Subject:
    """A model with no ranges gets them from the peers' pictures, with no layer kept in float for accuracy's sake."""
    pictures, images = _draw(CALIBRATION_PICTURES, 6, load_any(subject.model).form, scratch)
    if is_quantised(engine, subject.model):
        return replace(subject, calibration=images)
    model = scratch / "int8.safetensors"
    run_engine(engine, "quantize", *pictures, "-m", subject.model, "-o", model, "--device", "cpu", "--max-distance", 2)
    return replace(subject, model=model, calibration=images)


@torch.no_grad()
def prepare(engine: str, model: Path, on_gpu: bool, scratch: Path) -> Subject:
    """With adapters, the first picture's person is forgotten, so routes are mixed."""
    loaded = load_any(model).requires_grad_(False)
    pictures, images = _draw(PICTURES, 5, loaded.form, scratch)
    arguments = list[str | Path](pictures)

    network: nn.Module = loaded
    if isinstance(loaded, Vit) and loaded.trunk_depth() < loaded.shape.depth:
        frozen, policy = loaded(images), scratch / "policy.safetensors"
        threshold = (1 + float((frozen[1:] @ frozen[0]).max())) / 2
        options = ["--trained", "-m", model, "--device", "cpu", "--threshold", threshold]
        run_engine(engine, "forget", "add", *options, policy, "first", pictures[0])
        network, arguments = RoutedVit(loaded, frozen[0], threshold).eval(), [*arguments, "--forget", policy]

    expected, bound = network(images), CUDA_PARITY_BOUND if on_gpu else CPU_PARITY_BOUND
    if on_gpu and isinstance(network, ExportedNetwork):
        # Untrained networks amplify rounding, so their bound follows what fp16 does to PyTorch itself.
        network.round_to_fp16 = True
        bound = max(bound, 3 * float((network(images) - expected).norm(dim=1).max()))
        network.round_to_fp16 = False
    if not math.isfinite(bound) or not torch.pdist(expected).min() > 2 * bound:
        raise InputError(f"{model}: it gives unlike pictures nearly one embedding, so agreement would show nothing")
    return Subject(model, arguments, network, images, expected, bound)
