"""Checks an exported model on the engine itself."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from .errors import InputError
from .images import read_pixels
from .reference import embed_files, load_exported

CPU_PARITY_BOUND = 2e-4


def find_engine(option: str | None) -> str | None:
    """The engine named by --engine or REID_ENGINE, which must then exist, or else the one on PATH, if any."""
    named = option or os.environ.get("REID_ENGINE")
    found = shutil.which(named or "reid-engine")
    if named and found is None:
        raise InputError(f"{named}: no such program; build it, or correct --engine or REID_ENGINE")
    return found


def parity_distance(engine: str, model: Path, images: Sequence[Path]) -> float:
    """The largest distance between the engine's embedding of an image and PyTorch's."""
    form = load_exported(model).form
    with tempfile.TemporaryDirectory() as scratch:
        # As PNG, because JPEG decoders differ by design.
        copies = [Path(scratch) / f"{index:04}.png" for index in range(len(images))]
        for image, copy in zip(images, copies, strict=True):
            Image.fromarray(read_pixels(image, form).numpy()).save(copy)
        output = Path(scratch) / "embeddings.npy"
        command: list[str | Path] = [engine, "embed", "-m", model, "--device", "cpu", *copies, "-o", output]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise InputError(f"{model} is written, but {engine} failed on it: {' '.join(result.stderr.split())}")
        return float(np.linalg.norm(np.load(output) - embed_files(model, copies), axis=1).max())
