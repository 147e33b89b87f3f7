"""From a checkpoint's tensors to a graph, and to the values that the engine should compute."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..export import PRECISIONS, GraphWriter
from ..images import normalise, resized_pixels, unit_range
from ..variant import InputFormat
from .lora import Adapter
from .osnet import trace_osnet
from .resnet import PREFIXES, trace_resnet
from .settings import Settings
from .trace import Map, Trace
from .vit import VitTrace
from .vit_heads import trace_vit
from .weights import Weights

# Five halvings leave a pixel.
SMALLEST_SIDE = 32
LARGEST_SIDE = 2048


class Converted(NamedTuple):
    writer: GraphWriter
    architecture: str
    form: InputFormat
    metadata: dict[str, str]
    cameras: Sequence[str]
    pixels: Tensor  # of the pictures, at the model's size
    probes: dict[str, Tensor]  # by node: a row for each picture, from the literal forward pass


def _take_stored_normalisation(weights: Weights, settings: Settings) -> None:
    """Older fast-reid files hold it, on a scale of 0 to 255."""
    for name in ("mean", "std"):
        if weights.has(f"pixel_{name}"):
            settings.found[name] = tuple((weights.take(f"pixel_{name}", 1, 3, 1, 1).flatten() / 255).tolist())


@torch.no_grad()
def convert(
    weights: Weights, adapter: Adapter | None, settings: Settings, pictures: Sequence[Image.Image], precision: str
) -> Converted:
    def prepared(smallest: int) -> tuple[Tensor, Tensor]:
        form = settings.form()
        if not all(smallest <= side <= LARGEST_SIDE for side in settings["size"]):
            raise InputError(f"--size needs sides of {smallest} to {LARGEST_SIDE}, not {form.height}x{form.width}")
        if not min(form.std) > 0:
            raise InputError(f"{weights.path}: the pixels' deviations must be positive, not {form.std}")
        pixels = torch.stack([resized_pixels(picture, form) for picture in pictures])
        return pixels, normalise(unit_range(pixels), form)

    writer = GraphWriter(PRECISIONS[precision])
    cameras: Sequence[str] = ()
    _take_stored_normalisation(weights, settings)
    if settings.knows("layer_norm_eps"):
        vit = VitTrace(weights, adapter, settings, writer)
        pixels, images = prepared(vit.shape.patch)
        architecture, metadata = trace_vit(vit, images)
        probes, cameras = vit.probes, vit.cameras
    elif adapter:
        raise InputError(f"{adapter.weights.path}: LoRA adapters are imported for ViTs, and {weights.path} is not one")
    else:
        pixels, images = prepared(SMALLEST_SIDE)
        prefix = next((prefix for family, prefix in PREFIXES.items() if settings.preset.startswith(family)), None)
        trace, source = Trace(weights, writer, prefix or ""), Map("image", images)
        architecture = trace_osnet(trace, source) if prefix is None else trace_resnet(trace, source, settings)
        probes, metadata = trace.probes, {}
    weights.require_all_taken()
    if adapter:
        adapter.weights.require_all_taken()
    if overflowed := [node for node, values in probes.items() if not values.isfinite().all()]:
        raise InputError(f"{weights.path}: its layer {overflowed[0]} gives values that are not finite")
    return Converted(writer, architecture, settings.form(), metadata, cameras, pixels, probes)
