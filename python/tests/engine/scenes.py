"""Footage of drawn people who walk through a camera."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from PIL import Image

from reid_train.figures import draw_people

WIDTH, HEIGHT = 400, 144

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@cache
def cast():
    """Four views of each of eight people."""
    return draw_people(8, 4, seed=11)


def film(folder, visits, with_ids=True):
    """Writes `frames/` and `boxes.txt`. A visit is a person, a track, a lane from 0 to 3, and a range of frames."""
    (folder / "frames").mkdir(parents=True)
    rows = []
    for number in range(1, max(frames[-1] for *_, frames in visits) + 1):
        frame = Image.new("RGB", (WIDTH, HEIGHT), "grey")
        for person, track, lane, frames in visits:
            if number in frames:
                left = 90 * lane + number % 50
                frame.paste(cast()[person][3 * (number % 2)], (left, 8))
                rows.append(f"{number},{track if with_ids else -1},{left + 1},9,64,128\n")
        frame.save(folder / f"frames/{number:04}.png", compress_level=1)
    (folder / "boxes.txt").write_text("".join(rows))
    return f"{folder}/frames:{folder}/boxes.txt"


def encode(folder, name="clip.mkv", rate=10):
    """The same frames as a video, without loss."""
    command = ["ffmpeg", "-v", "error", "-framerate", str(rate), "-i", "frames/%04d.png", "-c:v", "ffv1", name]
    subprocess.run(command, cwd=folder, check=True)
    return folder / name
