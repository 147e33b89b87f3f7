"""Embeds an archive of crops on a Ray cluster, or on this machine if there is none.

    pip install 'ray[data]' pillow        # and the reid_engine wheel, on every node
    python examples/ray_embed.py archive/ embeddings/ --workers 8 --gpus 1

The output is Parquet, with a `source`, a `status` and an `embedding` for each picture, in no fixed order. The embedding
is zeros unless the status is "ok". Every node must be able to read the archive, the model and the policy.
"""

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np
import ray.data
from PIL import Image, ImageOps

from reid_engine import Engine, Frame

EXTENSIONS = ["jpg", "jpeg", "png", "bmp", "webp"]


class Embedder:
    """Ray makes one in each worker, so a model is loaded once."""

    def __init__(self, **settings: Any) -> None:
        self.engine = Engine(**settings)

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
        return {"source": batch["path"], "status": statuses, "embedding": embeddings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", help="a folder, or an address that Ray reads, such as s3://bucket/crops")
    parser.add_argument("output", help="a folder that does not exist yet, or such an address")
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
    pictures = ray.data.read_binary_files(arguments.archive, include_paths=True, file_extensions=EXTENSIONS)
    embedded = pictures.map_batches(
        Embedder,
        fn_constructor_kwargs=settings,
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        batch_size=128,
        num_cpus=arguments.cpus,
        num_gpus=arguments.gpus,
    )
    embedded.write_parquet(arguments.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
