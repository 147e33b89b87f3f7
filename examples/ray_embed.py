"""Embeds crops, or clips with boxes, on a Ray cluster, or on this machine if there is none.

    pip install 'ray[data]' pillow        # and the reid_engine wheel, on every node
    python examples/ray_embed.py crops/ embeddings/ --workers 8 --gpus 1
    python examples/ray_embed.py footage/ archive/ --clips --workers 8 --gpus 1

Crops give Parquet, with a `source`, a `status` and an `embedding` for each picture, in no fixed order. The embedding is
zeros unless the status is "ok". With --galleries they give an archive that `reid-engine search` reads, as clips do.

A clip is CAMERA/NAME.mp4 (or another video), with its boxes in NAME.txt. A time in its name, such as 20260301T090000,
is its start in the worker's time zone. Clips need `reid-engine` and `ffmpeg` on every node. Those that have a gallery
already are passed over, so a job that was cut off can be run again.

Every node must be able to read the inputs, the model and the policy, and to write the archive.
"""

import argparse
import io
import re
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import ray.data
from PIL import Image, ImageOps

from reid_engine import Engine, Frame

EXTENSIONS = ["jpg", "jpeg", "png", "bmp", "webp"]
VIDEOS = {".mp4", ".mkv", ".avi", ".mov", ".ts", ".webm"}


class Embedder:
    """Ray makes one in each worker, so a model is loaded once."""

    def __init__(self, archive: Path | None, **settings: Any) -> None:
        self.engine, self.archive = Engine(**settings), archive

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        frames, statuses = {}, np.empty(len(batch["path"]), object)
        for row, data in enumerate(batch["bytes"]):
            try:
                picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
                frames[row] = Frame(np.asarray(picture), None, "rgb")
            except Exception as error:
                # Pillow raises many kinds, and one bad file must not end the job.
                statuses[row] = f"unreadable ({type(error).__name__})"
        found, rows = self.engine.embed(frames.values()), list(frames)
        embeddings = np.zeros((len(statuses), self.engine.dimension), np.float32)
        embeddings[rows], statuses[rows] = found.features, found.statuses
        if self.archive:
            gallery = self.engine.gallery()
            if gallery.add(list(batch["path"][statuses == "ok"]), embeddings[statuses == "ok"]):
                gallery.save(self.archive / f"{uuid.uuid4()}.safetensors")
        return {"source": batch["path"], "status": statuses, "embedding": embeddings}


def embed_clip(clip: dict[str, Any], flags: list[str]) -> dict[str, Any]:
    """The command line decodes the video, reads any tracker's boxes and keeps a few rows of each track."""
    video, gallery = Path(clip["source"]), Path(clip["gallery"])
    gallery.parent.mkdir(parents=True, exist_ok=True)
    command = ["reid-engine", "embed", str(video), "--boxes", str(video.with_suffix(".txt")), "-o", str(gallery)]
    command += [f"--camera={video.parent.name}", "--per-track", *flags]
    if start := re.search(r"(\d{4}-?\d\d-?\d\d)[T_ -](\d\d)[:-]?(\d\d)[:-]?(\d\d)", video.stem):
        command += ["--start", "{}T{}{}{}".format(start[1].replace("-", ""), *start.groups()[1:])]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    return {"source": clip["source"], "status": "ok" if run.returncode == 0 else run.stderr.strip()}


def embed_clips(arguments: argparse.Namespace, settings: dict[str, Any]) -> ray.data.Dataset:
    footage, archive = Path(arguments.input).resolve(), Path(arguments.output).resolve()
    videos = sorted(path for path in footage.rglob("*") if path.suffix.lower() in VIDEOS)
    galleries = {video: archive / f"{video.relative_to(footage)}.safetensors" for video in videos}
    clips = [{"source": str(video), "gallery": str(path)} for video, path in galleries.items() if not path.exists()]
    names = {"model": "model", "policy": "forget", "device": "device", "threads": "threads"}
    flags = [f"--{flag}={settings[name]}" for name, flag in names.items() if settings[name]]
    return ray.data.from_items(clips, override_num_blocks=max(len(clips), 1)).map(
        embed_clip,
        fn_args=[flags],
        compute=ray.data.TaskPoolStrategy(size=arguments.workers),
        num_cpus=arguments.cpus,
        num_gpus=arguments.gpus,
    )


def embed_crops(arguments: argparse.Namespace, settings: dict[str, Any]) -> ray.data.Dataset:
    archive = Path(arguments.output).resolve() if arguments.galleries else None
    if archive:
        archive.mkdir(parents=True)
    return ray.data.read_binary_files(arguments.input, include_paths=True, file_extensions=EXTENSIONS).map_batches(
        Embedder,
        fn_constructor_kwargs=settings | {"archive": archive},
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        batch_size=128,
        num_cpus=arguments.cpus,
        num_gpus=arguments.gpus,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", help="a folder, or for crops an address that Ray reads, such as s3://bucket/crops")
    parser.add_argument("output", help="a new folder, or for Parquet such an address; for clips, it may exist")
    parser.add_argument("--clips", action="store_true", help="the input holds videos with their boxes")
    parser.add_argument("--galleries", action="store_true", help="write crops' rows as an archive, in place of Parquet")
    parser.add_argument("--model", type=Path, help="by default the built-in starter model")
    parser.add_argument("--forget", type=Path, metavar="POLICY", help="make the people in this policy unmatchable")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    parser.add_argument("--gpus", type=float, default=0, help="for each worker")
    arguments = parser.parse_args()

    settings = {
        "model": arguments.model and arguments.model.resolve(),
        "policy": arguments.forget and arguments.forget.resolve(),
        "device": "cuda" if arguments.gpus else "cpu",
        "threads": arguments.cpus,
    }
    # A wrong model or policy should fail here and once, not in every worker.
    Engine(**settings | {"device": "cpu"})
    embedded = (embed_clips if arguments.clips else embed_crops)(arguments, settings)
    if not (arguments.clips or arguments.galleries):
        return embedded.write_parquet(arguments.output, mode=ray.data.SaveMode.ERROR)
    failures = [row for row in embedded.iter_rows() if row["status"] not in ("ok", "suppressed")]
    sys.exit("\n".join(f"{row['source']}: {row['status']}" for row in failures) or None)


if __name__ == "__main__":
    main()
