"""Times `search` on archives of a million and of ten million rows by turns, and watches its private memory."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from reid_train.engine import find_engine

ENGINE = find_engine(None) or "reid-engine"
QUERY = Path(__file__).parents[2] / "examples/crops/person1_view1.png"
ROWS_IN_A_FILE, ROWS_OF_A_TRACK = 10_000, 5
ABSENT = np.iinfo(np.int64).min


def write_gallery(path: Path, seed: int, model: dict[str, int | str]) -> None:
    rows = np.random.default_rng(seed).random((ROWS_IN_A_FILE, int(model["dimension"])), np.float32) - 0.5
    sources = [f"clip{seed}.mp4#frame={row + 1}&id={row // ROWS_OF_A_TRACK}&box=1,1,40,90" for row in range(len(rows))]
    details = np.full((len(rows), 8), ABSENT)
    details[:, 1], details[:, 2], details[:, 5] = (
        0,
        np.arange(len(rows)) * 10**9,
        np.arange(len(rows)) // ROWS_OF_A_TRACK,
    )
    tensors = {
        "embeddings": rows / np.linalg.norm(rows, axis=1, keepdims=True),
        "sources": np.frombuffer("".join(sources).encode(), np.uint8),
        "source_ends": np.cumsum([len(source) for source in sources]),
        "details": details,
        "centres": rows[:0],
    }
    metadata = {"format": "reid-engine-gallery", "format_version": "2", "cameras": '["gate"]'}
    save_file(tensors, path, metadata | {"model_fingerprint": str(model["fingerprint"])})


def search(archive: Path) -> tuple[float, float]:
    """Seconds, and the most megabytes of anonymous memory that were seen."""
    start, most = time.perf_counter(), 0.0
    with subprocess.Popen(
        [ENGINE, "search", archive, QUERY, "--device", "cpu"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            resident, shared = map(int, Path(f"/proc/{process.pid}/statm").read_text().split()[1:3])
            most = max(most, (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 1e6)
            time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - start, most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--distinct", type=int, default=100, help="the other files are links, so that all stay in the cache"
    )
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    model = json.loads(subprocess.run([ENGINE, "info", "--json"], check=True, capture_output=True).stdout)
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name) / "large/small", Path(name) / "large"
        small.mkdir(parents=True)
        paths = [(small if number < 100 else large) / f"{number}.safetensors" for number in range(1000)]
        for number, path in enumerate(paths):
            if number < arguments.distinct:
                write_gallery(path, number, model)
            else:
                path.hardlink_to(paths[number % arguments.distinct])
        os.sync()
        turns = [(search(small), search(large)) for _ in range(arguments.turns)]
    for rows, runs in zip(("one", "ten"), zip(*turns, strict=True), strict=True):
        seconds, megabytes = zip(*runs, strict=True)
        print(f"{rows} million rows: {statistics.median(seconds):.2f} s, {max(megabytes):.0f} MB")
    print(f"ratio {statistics.median(ten[0] / one[0] for one, ten in turns):.1f}")


if __name__ == "__main__":
    main()
