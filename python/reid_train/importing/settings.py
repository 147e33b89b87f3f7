"""What a checkpoint's tensors do not record."""

from dataclasses import dataclass, field
from typing import Any

from ..starting.vit_pretrained import POSITION_RESIZE
from ..variant import IMAGENET_MEAN, IMAGENET_STD, InputFormat
from ..vit import VIT_INPUT

_PIXELS = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "resize": "pillow-bilinear"}
_OSNET = {"size": (256, 128), **_PIXELS}
_RESNET = _OSNET | {"last_stride": 1, "stem": "relu", "max_pool": "padded", "pooling": "average", "gem_p": 3.0}
_FAST_REID = _RESNET | {"resize": "pillow-bicubic", "max_pool": "ceil", "feature": "after-neck"}
# A ViT's size and stride come from its position embeddings.
_VIT = _PIXELS | {"mean": VIT_INPUT.mean, "std": VIT_INPUT.std, "layer_norm_eps": 1e-6}
_VIT |= {"position_resize": POSITION_RESIZE["vit"]}
_SENET = _RESNET | {"max_pool": "ceil"}
_TRANSREID = _VIT | {"feature": "before-neck", "camera_scale": 3.0}

PRESETS: dict[str, dict[str, Any]] = {
    "fast-reid-bot": _FAST_REID,
    "fast-reid-agw": _FAST_REID | {"pooling": "gem"},
    "fast-reid-sbs": _FAST_REID | {"pooling": "gem", "size": (384, 128)},
    "fast-reid-vit": _TRANSREID | {"resize": "pillow-bicubic", "feature": "after-neck"},
    "strong-baseline": _RESNET | {"stem": "linear", "feature": "after-neck"},
    "strong-baseline-ibn": _RESNET | {"feature": "after-neck"},
    "strong-baseline-senet": _SENET | {"feature": "after-neck"},
    "transreid-resnet": _RESNET | {"size": (384, 128), "stem": "linear", "max_pool": "2x2", "feature": "after-neck"},
    "torchreid-resnet": _RESNET | {"last_stride": 2},
    "torchreid-resnet-fc512": _RESNET,
    "torchreid-senet": _SENET | {"last_stride": 2},
    "torchreid-senet-fc512": _SENET,
    "torchreid-osnet": _OSNET,
    "transreid": _TRANSREID | {"jigsaw_shift": 5, "jigsaw_groups": 2},
    "clip-reid": _TRANSREID | {"layer_norm_eps": 1e-5, "camera_scale": 1.0},
    "timm-vit": _VIT | {"resize": "pillow-bicubic"},
    "hf-vit": _VIT | {"layer_norm_eps": 1e-12},
    "hf-dinov2": _VIT | _PIXELS | {"resize": "pillow-bicubic", "position_resize": POSITION_RESIZE["dinov2"]},
}


def as_option(name: str, value: Any) -> str:
    """A setting as it would be typed."""
    parts = value if isinstance(value, tuple) else (value,)
    text = ("x" if name == "size" else ",").join(
        f"{part:.6g}" if isinstance(part, float) else str(part) for part in parts
    )
    return f"--{name.replace('_', '-')} {text}"


@dataclass
class Settings:
    """An option beats what the files say, which beats the preset. Each value that is read is kept, with its origin."""

    preset: str
    given: dict[str, Any]
    found: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)  # beyond the preset
    used: dict[str, tuple[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        origins = {"given": self.given, "found": self.found, "assumed": PRESETS[self.preset] | self.assumed}
        self.used[name] = next((origin, values[name]) for origin, values in origins.items() if name in values)
        return self.used[name][1]

    def knows(self, name: str) -> bool:
        """Whether the preset's networks have such a setting."""
        return name in PRESETS[self.preset]

    def form(self) -> InputFormat:
        height, width = self["size"]
        return InputFormat(height, width, self["mean"], self["std"], self["resize"])

    def options_from(self, origin: str) -> str:
        return " ".join(as_option(name, value) for name, (source, value) in self.used.items() if source == origin)
