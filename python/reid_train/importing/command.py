"""`reid-train import`."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..decode import read_image
from ..engine import CPU_PARITY_BOUND, CUDA_PARITY_BOUND, NOT_CHECKED, find_engine, report_parity
from ..errors import InputError
from ..export import PRECISIONS
from ..figures import draw_people
from ..file_kinds import MODEL
from ..files import Outputs
from ..options import add_engine_option, listed, number, size
from ..starting.vit_pretrained import POSITION_FILTERS
from ..variant import MAX_POOL_CHOICES, RESIZE_FILTERS, STEM_CHOICES
from ..vit import MAX_PATCH
from .compare import Comparison
from .convert import Converted, convert
from .families import SHARED_NAMES, recognise
from .lora import Adapter, is_adapter
from .settings import PRESETS, Settings, as_option
from .weights import Weights, locate

DRAWN_PICTURES = 3
# The comparison is with the checkpoint's own weights, so their rounding to fp16 counts.
BOUNDS = {"fp32": CPU_PARITY_BOUND, "fp16": CUDA_PARITY_BOUND}
POSITIVE = number(float, 1e-30)
OVERRIDES: dict[str, dict[str, Any]] = {
    "size": {"type": size, "metavar": "HxW", "help": "of the input"},
    "mean": {"type": listed(number(float, 0, 1), 3), "metavar": "R,G,B", "help": "of pixels scaled to 0..1"},
    "std": {"type": listed(number(float, 1e-30, 2), 3), "metavar": "R,G,B", "help": "of pixels scaled to 0..1"},
    "resize": {"choices": RESIZE_FILTERS},
    "feature": {"choices": ("before-neck", "after-neck"), "help": "which side of the batch-norm neck is the embedding"},
    "last_stride": {"type": int, "choices": (1, 2), "help": "of a ResNet's fourth stage"},
    "stem": {"choices": STEM_CHOICES, "help": "whether a ReLU follows a ResNet's first convolution"},
    "max_pool": {"choices": MAX_POOL_CHOICES, "help": "3x3 with padding 1, 3x3 in ceil_mode with none, or 2x2"},
    "pooling": {"choices": ("average", "gem"), "help": "of a ResNet's last feature map"},
    "gem_p": {"type": POSITIVE, "metavar": "P", "help": "GeM's exponent"},
    "stride": {"type": number(int, 1, MAX_PATCH + 1), "help": "between a ViT's patches"},
    "position_resize": {"choices": POSITION_FILTERS, "help": "fits a ViT's square position grid to --size"},
    "layer_norm_eps": {"type": POSITIVE, "metavar": "EPSILON"},
    "heads": {"type": number(int, 1), "metavar": "N", "help": "of a ViT's attention"},
    "cameras": {"type": listed(str), "metavar": "NAME,...", "help": "a domain's name for each camera embedding"},
    "camera_scale": {"type": POSITIVE, "metavar": "FACTOR", "help": "of the camera embeddings: SIE_COE"},
    "jigsaw_shift": {"type": number(int, 1), "metavar": "N", "help": "of TransReID's JPM: SHIFT_NUM"},
    "jigsaw_groups": {"type": number(int, 1), "metavar": "N", "help": "of TransReID's JPM: SHUFFLE_GROUP"},
    "lora_alpha": {"type": POSITIVE, "metavar": "ALPHA"},
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file, a Hugging Face or PEFT folder, or hf:OWNER/REPO")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL", help="the .safetensors to write")
    parser.add_argument("--base", metavar="CHECKPOINT", help="a LoRA adapter's model (default: the one that it names)")
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="fp32", help="of conv and linear weights (default: fp32)"
    )
    parser.add_argument("--images", nargs="+", type=Path, metavar="IMAGE", help="to compare on (default: drawn people)")
    add_engine_option(parser)
    group = parser.add_argument_group(
        "what tensors do not record", "Each option replaces one value of the preset; docs/checkpoints.md lists them."
    )
    group.add_argument("--preset", choices=PRESETS, metavar="NAME", help="%(choices)s (default: by the tensors' names)")
    for name, options in OVERRIDES.items():
        group.add_argument(f"--{name.replace('_', '-')}", **options)


def _read(arguments: argparse.Namespace) -> tuple[Weights, Adapter | None]:
    def weights_of(source: str) -> Weights:
        path = locate(source)
        Outputs([path, *(arguments.images or [])], arguments.force).claim(arguments.output, MODEL)
        return Weights(path)

    weights = weights_of(arguments.checkpoint)
    if is_adapter(weights):
        adapter = Adapter(weights)
        return weights_of(arguments.base or adapter.base()), adapter
    if arguments.base:
        raise InputError(f"{weights.path}: not a PEFT adapter, so --base does not apply")
    return weights, None


def _describe(converted: Converted, settings: Settings, adapter: Adapter | None) -> None:
    merged = f", with {len(adapter.modules)} LoRA pairs merged" if adapter else ""
    lines = [f"{converted.architecture}{merged}, read with --preset {settings.preset}"]
    for origin, label in (("found", "found in its files"), ("assumed", "assumed")):
        if options := settings.options_from(origin):
            lines.append(f"{label}: {options}")
    if settings.preset.startswith("torchreid"):
        settings.notes.append("Torchreid ranks by Euclidean distance unless told otherwise; the engine ranks by cosine")
    print(*lines, *(f"note: {note}" for note in settings.notes), sep="\n", file=sys.stderr)


def _compare(engine: str, converted: Converted, model: Path, precision: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(engine, converted, Path(scratch))
        if status := report_parity(comparison.distance(model), BOUNDS[precision]):
            node = comparison.first_difference(BOUNDS[precision])
            advice = "; try --precision fp32" if precision == "fp16" else ""
            print(f"the first layer that differs is {node['name']} ({node['op']}){advice}", file=sys.stderr)
        return status


def run(arguments: argparse.Namespace) -> int:
    engine = find_engine(arguments.engine)
    if arguments.output.suffix != ".safetensors":
        raise InputError(f"{arguments.output}: a model's name ends in .safetensors")
    if arguments.images:
        pictures = [read_image(path) for path in arguments.images]
    else:
        pictures = [view for [view] in draw_people(DRAWN_PICTURES, 1, seed=0)]
    weights, adapter = _read(arguments)
    given = {name: value for name in OVERRIDES if (value := getattr(arguments, name)) is not None}
    settings = Settings(recognise(weights, arguments.preset), given)
    converted = convert(weights, adapter, settings, pictures, arguments.precision)
    if idle := [as_option(name, value) for name, value in given.items() if name not in settings.used]:
        raise InputError(f"{weights.path}: {idle[0]} does not apply to this {settings.preset} model")
    if settings.preset == "strong-baseline" and not (arguments.preset or arguments.max_pool):
        settings.notes.append(SHARED_NAMES)
    _describe(converted, settings, adapter)
    converted.writer.save(
        arguments.output, converted.architecture, converted.form, converted.cameras, **converted.metadata
    )
    print(f"wrote {arguments.output}: {arguments.output.stat().st_size / 1e6:.1f} MB", file=sys.stderr)
    if engine is None:
        print(NOT_CHECKED, file=sys.stderr)
        return 0
    return _compare(engine, converted, arguments.output, arguments.precision)
