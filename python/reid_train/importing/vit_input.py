"""A ViT's settings, from the JSON files beside it and from the number of its position embeddings."""

import math
from typing import Any

from torch import Tensor

from ..errors import InputError
from ..starting.vit_pretrained import resized_positions
from ..vit import HEAD_SIZE, VitShape
from .settings import Settings
from .trace import CHANNEL_MULTIPLE
from .weights import Weights

USUAL_SIZES = ((256, 128), (384, 128))
OVERLAPPING_STRIDE = 12
MAX_HEAD_SIZE = 128
SMALL_VIT_HEADS = 8
# By timm's names, and by Pillow's numbers, which Hugging Face stores.
FILTERS = {"bilinear": "pillow-bilinear", "bicubic": "pillow-bicubic", 2: "pillow-bilinear", 3: "pillow-bicubic"}
# What each library does to the position grid when it runs a model at another size.
OWN_POSITION_RESIZE = {"timm-vit": "bicubic-antialiased", "hf-vit": "bicubic", "hf-dinov2": "bicubic"}


def _numbers(value: Any, kind: type, length: int) -> tuple[Any, ...]:
    values = tuple(map(kind, value if isinstance(value, list) else [value] * length))
    if len(values) != length:
        raise ValueError(f"expected {length} numbers, not {value}")
    return values


def read_configs(weights: Weights, settings: Settings) -> None:
    """Takes what Hugging Face's and timm's files say, and refuses what the engine would run wrongly."""
    config = weights.beside("config.json")
    pixels = config.get("pretrained_cfg") or weights.beside("preprocessor_config.json")
    where = weights.path.with_name("config.json")
    try:
        stated = config | config.get("model_args", {})
        if heads := stated.get("num_attention_heads", stated.get("num_heads")):
            settings.found["heads"] = int(heads)
        for name, usual in (("hidden_act", "gelu"), ("act_layer", "gelu"), ("global_pool", "token")):
            if stated.get(name, usual) != usual:
                raise InputError(f"{where}: {name} is {stated[name]!r}; only {usual!r} can be imported")
        if "layer_norm_eps" in stated:
            settings.found["layer_norm_eps"] = float(stated["layer_norm_eps"])
        if size := stated.get("image_size", stated.get("img_size")):
            settings.found["size"] = _numbers(size, int, 2)
        if "dinov2" in stated.get("architecture", ""):  # only timm's file has that key
            settings.found["position_resize"] = OWN_POSITION_RESIZE["timm-vit"]
        for name, neutral in (("mean", 0.0), ("std", 1.0)):
            if value := pixels.get(name, pixels.get(f"image_{name}")):
                settings.found[name] = _numbers(value if pixels.get("do_normalize", True) else neutral, float, 3)
        if resize := FILTERS.get(pixels.get("interpolation", pixels.get("resample"))):
            settings.found["resize"] = resize
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{where}, or the preprocessor_config.json beside it, is malformed: {error}") from error


def count_heads(weights: Weights, settings: Settings, width: int, is_small: bool) -> int:
    """Tensors do not show it."""
    settings.assumed["heads"] = SMALL_VIT_HEADS if is_small else width // HEAD_SIZE
    heads = settings["heads"]
    if settings.used["heads"][0] == "assumed" and not is_small and width % HEAD_SIZE:
        raise InputError(f"{weights.path}: its width, {width}, does not divide into heads of {HEAD_SIZE}; give --heads")
    if heads < 1 or width % (heads * CHANNEL_MULTIPLE) or width > heads * MAX_HEAD_SIZE:
        where = weights.path.with_name("config.json") if settings.used["heads"][0] == "found" else weights.path
        raise InputError(
            f"{where}: a width of {width} does not make {heads} heads that the engine runs, whose size is a multiple "
            f"of {CHANNEL_MULTIPLE} up to {MAX_HEAD_SIZE}"
        )
    return heads


def name_cameras(weights: Weights, settings: Settings, count: int) -> tuple[str, ...]:
    """By default they count from 1, as Market-1501's file names do."""
    settings.assumed["cameras"] = tuple(f"c{number}" for number in range(1, count + 1))
    names = settings["cameras"]
    if not len(names) == len(set(names)) == count or not all(names):
        raise InputError(
            f"{weights.path}: it has {count} camera embeddings, so --cameras needs as many different names"
        )
    settings.notes.append("give the engine each crop's camera with --domain; without it, the cameras' mean is used")
    return names


def _tokens(size: tuple[int, int], patch: int, stride: int) -> int:
    return 1 + math.prod(max((side - patch) // stride + 1, 0) for side in size)


def _resized(stored: Tensor, width: int, patch: int, settings: Settings) -> Tensor:
    side, method = math.isqrt(len(stored) - 1), settings["position_resize"]
    rows, columns = VitShape(width, patch=patch, stride=settings["stride"]).grid(settings.form())
    note = f"the {side}x{side} position grid was resized to {rows}x{columns}"
    if method != (own := OWN_POSITION_RESIZE[settings.preset]) and "position_resize" not in settings.given:
        note += f" bilinearly, as ReID training does; agreement with its own code needs --position-resize {own}"
    settings.notes.append(note)
    return resized_positions(stored, (rows, columns), method)


def fit_positions(
    weights: Weights, name: str, batch_axis: tuple[int, ...], width: int, patch: int, settings: Settings
) -> Tensor:
    """Settles the size and the stride, and returns a position embedding for each token that they give."""
    stored = weights.take(name, *batch_axis, None, width).reshape(-1, width)
    side = math.isqrt(len(stored) - 1)
    square = (side * patch, side * patch)
    sizes = [settings.found["size"]] if "size" in settings.found else [*USUAL_SIZES, square]
    strides = [settings.given["stride"]] if "stride" in settings.given else [patch, OVERLAPPING_STRIDE]

    def fitting(sizes: list[tuple[int, int]], strides: list[int]) -> list[tuple[tuple[int, int], int]]:
        return [(size, step) for size in sizes for step in strides if _tokens(size, patch, step) == len(stored)]

    implied = fitting(sizes, [patch, OVERLAPPING_STRIDE])
    # ImageNet models have a square grid, which ReID training starts by resizing. A ReID model's grid was learnt.
    resizable = implied[:1] == [(square, patch)] and settings.preset in OWN_POSITION_RESIZE
    if chosen := fitting([settings.given["size"]] if "size" in settings.given else sizes, strides):
        size, stride = chosen[0]
        # A grid that its files call square is not the oblong one that happens to have as many patches.
        if not (resizable and "size" in settings.found) or (size[0] - patch) // stride + 1 == side:
            settings.assumed.update(size=size, stride=stride)
            return stored
    settings.assumed.update(size=square if resizable else sizes[0], stride=patch)
    if resizable:
        return _resized(stored, width, patch, settings)
    size, stride = settings["size"], settings["stride"]
    advice = " or ".join(f"--size {height}x{across} --stride {step}" for (height, across), step in implied)
    raise InputError(
        f"{weights.path}: tensor {name} has shape {[*batch_axis, *stored.shape]}, but {size[0]}x{size[1]} "
        f"at stride {stride} needs {[*batch_axis, _tokens(size, patch, stride), width]}; "
        + (f"it fits {advice}" if advice else "give the --size and --stride that it was trained with")
    )
