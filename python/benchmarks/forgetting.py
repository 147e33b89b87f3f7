"""Measures what `forget purge` misses: of 25 of Market-1501's test people, or of each person in PETS 2009."""

import argparse
import json
import random
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from reid_train.engine import find_engine

ENGINE = find_engine(None) or "reid-engine"
FORGOTTEN = 25


def run(*arguments: object) -> str:
    return subprocess.run([ENGINE, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def dropped(policy: Path, gallery: Path) -> list[dict[str, str]]:
    return list(json.loads(run("forget", "purge", policy, gallery, "--dry-run", "--json"))["removed"])


def save_gallery(path: Path, sources: Sequence[str], rows: NDArray[np.float32], fingerprint: str) -> Path:
    text, ends = np.frombuffer("".join(sources).encode(), np.uint8), np.cumsum([len(source) for source in sources])
    metadata = {"format": "reid-engine-gallery", "format_version": "1", "model_fingerprint": fingerprint}
    save_file({"embeddings": rows, "sources": text, "source_ends": ends}, path, metadata)
    return path


def lowest_threshold(policy: Path, others: Path, allowed: int) -> None:
    """Sets the lowest threshold at which a purge takes at most `allowed` of other people's rows."""
    low, high = 0.3, 0.95
    while high - low > 5e-4:
        run("forget", "calibrate", policy, "--threshold", (middle := (low + high) / 2), "--min-recall", 0)
        caught = json.loads(run("forget", "purge", policy, others, "--dry-run", "--json"))["dropped"]
        low, high = (middle, high) if caught > allowed else (low, middle)
    run("forget", "calibrate", policy, "--threshold", high, "--min-recall", 0)


def market(folder: Path, model: Path, scratch: Path, draws: int, embeddings: Path | None) -> None:
    parts = [sorted((folder / part).glob("*.jpg")) for part in ("query", "bounding_box_test")]
    paths = [path for part in parts for path in part if int(path.name.split("_")[0]) > 0]
    if not embeddings:
        run("embed", *paths, "-m", model, "-o", embeddings := scratch / "rows.npy")
    rows, fingerprint = np.load(embeddings), json.loads(run("info", model, "--json"))["fingerprint"]
    people = np.array([int(path.name[:4]) for path in paths])
    # A track for each person and camera.
    tracked = np.array(
        [f"c{path.name[6]}.mp4#frame={row + 1}&id={people[row]}&box=1,1,9,9" for row, path in enumerate(paths)]
    )
    loose, results = np.array([path.name for path in paths]), []
    for draw in range(draws):
        chosen = random.Random(draw).sample(sorted(set(people)), FORGOTTEN)
        enrolled = {person: np.flatnonzero(people == person)[::2] for person in chosen}
        is_theirs = np.isin(people, chosen)
        is_scored = is_theirs & ~np.isin(np.arange(len(paths)), np.concatenate(list(enrolled.values())))
        policies = {name: scratch / f"{name}{draw}" for name in ("one-mean", "new")}
        for name, policy in policies.items():
            for person, own in enrolled.items():
                flags = ["--threshold", 0.5, "-m", model, *(["--one-mean"] if name == "one-mean" else [])]
                run("forget", "add", policy, f"p{person}", *(paths[row] for row in own), *flags)
        results.append([])
        for policy, sources in ((policies["one-mean"], loose), (policies["new"], loose), (policies["new"], tracked)):
            others, theirs = (
                save_gallery(scratch / f"{name}.safetensors", sources[mask], rows[mask], fingerprint)
                for name, mask in (("others", ~is_theirs), ("theirs", is_scored))
            )
            lowest_threshold(policy, others, int((~is_theirs).sum()) // 100)
            results[-1].append(100 - 100 * len(dropped(policy, theirs)) / is_scored.sum())
    for name, misses in zip(("one mean", "every picture", "and by track"), np.transpose(results), strict=True):
        print(f"{name}: {misses.mean():.1f}% missed at 1% false routes; the draws gave {misses.round(1)}")


def pets(folder: Path, model: Path, scratch: Path) -> None:
    gallery = scratch / "clip.safetensors"
    run("embed", folder / "vtest.avi", "--boxes", folder / "gt.txt", "-m", model, "-o", gallery)
    person_of = dict(np.loadtxt(folder / "people.txt", delimiter=",", skiprows=1, dtype=int))
    sources = [json.loads(line)["source"] for line in run("gallery", "info", gallery, "--rows", "--json").splitlines()]
    tracks = np.array([int(source.split("&id=")[1].split("&")[0]) for source in sources])
    people = np.array([person_of[track] for track in tracks])
    for person in sorted(set(people)):
        visit = np.flatnonzero(tracks == tracks[people == person][0])
        policy, crops = scratch / f"policy{person}", [sources[visit[len(visit) * part // 8]] for part in (1, 3, 5, 7)]
        run("forget", "add", policy, "them", *crops, "-m", model)
        run("forget", "calibrate", policy, gallery)
        went = np.isin(sources, [row["source"] for row in dropped(policy, gallery)])
        theirs, others = 100 * went[people == person].mean(), 100 * went[people != person].mean()
        print(f"person {person}: {theirs:.1f}% of their rows went, and {others:.2f}% of everyone else's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["pets", "market"])
    parser.add_argument("folder", type=Path, help="Market-1501, or vtest.avi with gt.txt and people.txt")
    parser.add_argument("model", type=Path)
    parser.add_argument("--draws", type=int, default=3, help="of the people to forget")
    parser.add_argument(
        "--embeddings", type=Path, help="an .npy of Market's queries and labelled gallery, to save time"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.data == "pets":
            pets(arguments.folder, arguments.model, Path(scratch))
        else:
            market(arguments.folder, arguments.model, Path(scratch), arguments.draws, arguments.embeddings)


if __name__ == "__main__":
    main()
