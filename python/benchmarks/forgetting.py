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


def labelled_pictures(folder: Path) -> list[Path]:
    parts = [sorted((folder / part).glob("*.jpg")) for part in ("query", "bounding_box_test")]
    return [path for part in parts for path in part if int(path.name.split("_")[0]) > 0]


def draw_policy(
    policy: Path, paths: Sequence[Path], draw: int, *flags: object
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Enrols some people from half of their pictures. Returns their other pictures, and everyone else's."""
    people = np.array([int(path.name[:4]) for path in paths])
    chosen = random.Random(draw).sample(sorted(set(people)), FORGOTTEN)
    is_theirs = np.isin(people, chosen)
    is_scored = is_theirs.copy()
    for person in chosen:
        is_scored[own := np.flatnonzero(people == person)[::2]] = False
        run("forget", "add", policy, f"p{person}", *(paths[row] for row in own), "--threshold", 0.5, *flags)
    return is_scored, ~is_theirs


def precisions(folder: Path, model: Path, scratch: Path, draws: int) -> None:
    """The threshold is set in float, and then kept."""
    paths, fingerprint = labelled_pictures(folder), json.loads(run("info", model, "--json"))["fingerprint"]
    names, rows, shares = np.array([path.name for path in paths]), {}, np.zeros((2, 2, draws))
    for precision in ("float", "int8"):
        run("embed", *paths, "-m", model, "--precision", precision, "-o", embeddings := scratch / f"{precision}.npy")
        rows[precision] = np.load(embeddings)
    for draw in range(draws):
        masks = draw_policy(policy := scratch / f"policy{draw}", paths, draw, "-m", model)
        for index, values in enumerate(rows.values()):
            galleries = [
                save_gallery(scratch / f"{part}.safetensors", names[mask], values[mask], fingerprint)
                for part, mask in enumerate(masks)
            ]
            if index == 0:
                lowest_threshold(policy, galleries[1], int(masks[1].sum()) // 100)
            shares[index, :, draw] = [
                100 * len(dropped(policy, galleries[part])) / masks[part].sum() for part in (0, 1)
            ]
    for precision, (caught, false_routes) in zip(rows, shares, strict=True):
        print(f"{precision}: {100 - caught.mean():.1f}% missed, and {false_routes.mean():.2f}% false routes")
        print(f"  the draws gave {(100 - caught).round(1)} and {false_routes.round(2)}")


def market(folder: Path, model: Path, scratch: Path, draws: int, embeddings: Path | None) -> None:
    paths = labelled_pictures(folder)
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
        policies = {name: scratch / f"{name}{draw}" for name in ("one-mean", "new")}
        draw_policy(policies["one-mean"], paths, draw, "-m", model, "--one-mean")
        is_scored, is_others = draw_policy(policies["new"], paths, draw, "-m", model)
        results.append([])
        for policy, sources in ((policies["one-mean"], loose), (policies["new"], loose), (policies["new"], tracked)):
            others, theirs = (
                save_gallery(scratch / f"{name}.safetensors", sources[mask], rows[mask], fingerprint)
                for name, mask in (("others", is_others), ("theirs", is_scored))
            )
            lowest_threshold(policy, others, int(is_others.sum()) // 100)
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
    parser.add_argument("data", choices=["pets", "market", "market-int8"], help="the last takes a quantised model")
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
        elif arguments.data == "market-int8":
            precisions(arguments.folder, arguments.model, Path(scratch), arguments.draws)
        else:
            market(arguments.folder, arguments.model, Path(scratch), arguments.draws, arguments.embeddings)


if __name__ == "__main__":
    main()
