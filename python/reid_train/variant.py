"""Which network to build, and how pictures are prepared for it."""

import json
from dataclasses import dataclass

from .errors import InputError

ARCHITECTURES = ("cfd-r18", "cfd-r50")
CSBN_CHOICES = ("csbn", "bn", "in", "none")
CIN_CHOICES = ("cin", "bn", "in", "none")
MASK_CHOICES = ("c", "sc")
RESIZE_FILTERS = ("pillow-bilinear", "pillow-bicubic", "opencv-linear", "opencv-cubic")
STEM_CHOICES = ("relu", "linear")
MAX_POOL_CHOICES = ("padded", "ceil")
FULL_WIDTH = 64
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Variant:
    """The structure of a network. The defaults are the paper's main model."""

    arch: str = "cfd-r50"
    width: int = FULL_WIDTH
    domains: int = 3
    stages: tuple[int, ...] = (1, 2, 3, 4)
    splits: int = 2
    csbn: str = "csbn"
    cin: str = "cin"
    mask: str = "c"
    # An imported backbone decides these three.
    stem: str = "relu"
    max_pool: str = "padded"
    ibn: bool = False

    def __post_init__(self) -> None:
        if self.width < 8 or self.width % 8:
            raise InputError(f"the width must be a positive multiple of 8, not {self.width}")
        if not set(self.stages) <= {1, 2, 3, 4}:
            raise InputError(f"stages are numbered 1 to 4, not {self.stages}")

    @property
    def has_domain_rows(self) -> bool:
        return bool(self.stages) and self.csbn == "csbn"


@dataclass(frozen=True)
class InputFormat:
    """The model file's `input` entry."""

    height: int = 384
    width: int = 128
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    resize: str = "pillow-bilinear"

    @classmethod
    def from_json(cls, text: str) -> "InputFormat":
        fields = json.loads(text)
        return cls(**fields | {name: tuple(fields[name]) for name in ("mean", "std")})
