"""Scores a CFD network and a plain one on VIPeR, and gives their paired difference with a 95% bootstrap interval."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from reid_train.engine import find_engine

ENGINE = find_engine(None) or "reid-engine"
ADAPTING_CROPS = 200
RESAMPLES = 10_000

Cameras = dict[str, list[Path]]
Scores = NDArray[np.float64]


def run(*arguments: object) -> None:
    subprocess.run([ENGINE, *map(str, arguments)], check=True, stderr=subprocess.DEVNULL)


def scores(cameras: Cameras, model: Path, scratch: Path, has_domains: bool = False) -> Scores:
    """Each query's Rank-1 and average precision, in percent. A person has the same place in both cameras."""
    rows = []
    for name, crops in cameras.items():
        run("embed", *crops, "-m", model, "-o", scratch / "rows.npy", *(["--domain", name] if has_domains else []))
        rows.append(np.load(scratch / "rows.npy"))
    similarities = rows[0] @ rows[1].T
    ranks = (similarities >= similarities.diagonal()[:, None]).sum(1)
    return 100 * np.stack([ranks == 1, 1 / ranks], axis=1)


def adapted_scores(cameras: Cameras, model: Path, scratch: Path, *flags: str) -> Scores:
    """The two cameras are adapted on different people, so that no match is given away."""
    samples = {name: cameras[name][first::3][:ADAPTING_CROPS] for first, name in enumerate(cameras)}
    adapted = Path(tempfile.mkdtemp(dir=scratch)) / "model.safetensors"
    for name, crops in samples.items():
        run("adapt", *crops, "-m", model, "--name", name, *flags, "-o", adapted)
        model = adapted
    return scores(cameras, model, scratch, has_domains=True)


def report(label: str, first: Scores, second: Scores) -> None:
    gain = first - second
    draws = np.random.default_rng(0).integers(len(gain), size=(RESAMPLES, len(gain)))
    low, high = np.percentile(gain[draws].mean(1), [2.5, 97.5], axis=0)
    for index, name in enumerate(("Rank-1", "mAP")):
        means = f"{first[:, index].mean():.1f} - {second[:, index].mean():.1f} = {gain[:, index].mean():+.1f}"
        print(f"{label}, {name}: {means} ({low[index]:+.1f} to {high[index]:+.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("viper", type=Path, help="the folder that holds cam_a and cam_b")
    parser.add_argument("cfd", type=Path)
    parser.add_argument("plain", type=Path)
    arguments = parser.parse_args()
    cameras = {name: sorted((arguments.viper / f"cam_{name}").glob("*.bmp")) for name in "ab"}
    with tempfile.TemporaryDirectory() as name:
        scratch, both = Path(name), (arguments.cfd, arguments.plain)
        cfd, plain = (scores(cameras, model, scratch) for model in both)
        report("as trained", cfd, plain)
        # A plain network has no statistics for `adapt` to measure.
        report("CFD after adapt", adapted_scores(cameras, arguments.cfd, scratch), plain)
        cfd, plain = (adapted_scores(cameras, model, scratch, "--centre") for model in both)
        report("both centred", cfd, plain)


if __name__ == "__main__":
    main()
