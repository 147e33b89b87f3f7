"""From image files to the network's input, as the engine does it."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .errors import InputError
from .variant import InputFormat

FILTERS = {"pillow-bilinear": Image.Resampling.BILINEAR, "pillow-bicubic": Image.Resampling.BICUBIC}


def resized_pixels(image: Image.Image, form: InputFormat) -> Tensor:
    """8-bit RGB as [height, width, 3]."""
    return torch.from_numpy(np.array(image.convert("RGB").resize((form.width, form.height), FILTERS[form.resize])))


def read_pixels(path: Path, form: InputFormat) -> Tensor:
    try:
        with Image.open(path) as image:
            return resized_pixels(ImageOps.exif_transpose(image), form)
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot read the image: {error}") from error


def unit_range(pixels: Tensor) -> Tensor:
    """[N, H, W, 3] bytes as NCHW in 0..1."""
    return pixels.permute(0, 3, 1, 2) / 255


def normalise(images: Tensor, form: InputFormat) -> Tensor:
    mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (form.mean, form.std))
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)
