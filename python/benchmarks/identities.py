"""Scores lasting person ids: `identify` on PETS 2009, or the wheel's `Identities` on Market-1501's tracks."""

import argparse
import csv
import io
import json
import random
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from reid_train.engine import find_engine

LEAST_OVERLAP = 0.5
FIRST_UNSCORED_PERSON = 500
CROPS_FOR_A_MEAN = 200

Boxes = NDArray[np.float64]


def run(*arguments: object) -> str:
    return subprocess.run(
        [find_engine(None) or "reid-engine", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def best_agreement(pairs: Counter[tuple[object, object]]) -> int:
    """How many pairs of true and given ids agree when each true id has one given id, and the reverse."""
    true, given = ({name: index for index, name in enumerate({pair[side] for pair in pairs})} for side in (0, 1))
    counts = np.zeros((len(true), len(given)))
    for (a, b), count in pairs.items():
        counts[true[a], given[b]] = count
    return int(counts[linear_sum_assignment(counts, maximize=True)].sum())


def overlaps(box: Boxes, others: Boxes) -> Boxes:
    sides = np.minimum(box[:2] + box[2:], others[:, :2] + others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    return shared / (box[2:].prod() + others[:, 2:].prod(axis=1) - shared)


def idf1(folder: Path, output: str) -> tuple[float, int]:
    """For whole people, and how many ids there are. A row with no person counts as wrong."""
    truth = np.loadtxt(folder / "gt.txt", delimiter=",")
    people = dict(np.loadtxt(folder / "people.txt", delimiter=",", skiprows=1))
    rows, pairs = list(csv.DictReader(io.StringIO(output))), Counter[tuple[object, object]]()
    for row in filter(lambda row: row["person"], rows):
        present = truth[truth[:, 0] == int(row["frame"])]
        box = np.array([float(row[side]) for side in ("left", "top", "width", "height")])
        pairs.update(
            (people[track], row["person"]) for track in present[overlaps(box, present[:, 2:6]) >= LEAST_OVERLAP, 1]
        )
    return 200 * best_agreement(pairs) / (len(truth) + len(rows)), len({row["person"] for row in rows} - {""})


def pets(folder: Path, model: Path, flags: list[str]) -> None:
    for boxes, only in (("gt.txt", []), ("det.txt", ["--min-score", "0.5"])):
        output = run("identify", f"pets={folder / 'vtest.avi'}:{folder / boxes}", "-m", model, *only, *flags)
        print("{}: IDF1 {:.1f} with {} ids".format(boxes, *idf1(folder, output)))


def centred(model: Path, others: list[Path], scratch: Path) -> Path:
    site = scratch / "site.safetensors"
    for camera in "123456":
        crops = random.Random(0).sample([path for path in others if path.name[6] == camera], CROPS_FOR_A_MEAN)
        run("adapt", "--centre", *crops, "--name", camera, "-m", site if site.exists() else model, "-o", site)
    return site


def market(folder: Path, model: Path, centre: bool) -> None:
    from reid_engine import Engine

    paths = [
        path.resolve() for part in ("query", "bounding_box_test") for path in sorted((folder / part).glob("*.jpg"))
    ]
    people = {path: int(path.name.split("_")[0]) for path in paths}
    scored = [path for path in paths if 0 < people[path] < FIRST_UNSCORED_PERSON]
    others = [path for path in paths if people[path] >= FIRST_UNSCORED_PERSON]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = centred(model, others, scratch) if centre else model
        rows = [f"{path},{people[path]},{path.name[6]}\n" for path in random.Random(0).sample(others, 3000)]
        (scratch / "others.csv").write_text("path,person,camera\n" + "".join(rows))
        scores = run("eval", scratch / "others.csv", "-m", model, "--json", *(["--camera-domains"] if centre else []))
        threshold, engine = json.loads(scores)["threshold"], Engine(model, device="cpu")
        tracks = defaultdict(list)
        for camera in "123456":
            own = [path for path in scored if path.name[6] == camera]
            run("embed", *own, "-m", model, *(["--domain", camera] if centre else []), "-o", scratch / f"{camera}.npy")
            for path, row in zip(own, np.load(scratch / f"{camera}.npy"), strict=True):
                tracks[people[path], camera].append(row)

    # One track at a time and in no order, so that no two are ever known to be different people.
    order = random.Random(0).sample(sorted(tracks), len(tracks))
    for hindsight in (True, False):
        identities = engine.identities(threshold=threshold, hindsight=hindsight)
        for number, (person, camera) in enumerate(order):
            for frame, row in enumerate(tracks[person, camera]):
                identities.update(camera, 30 * number + frame / 10, [number], [row])
        visits = identities.settle()
        # A track that was split is right only if its longest part is.
        given = {visit.track: visit.person for visit in sorted(visits, key=lambda visit: visit.last - visit.first)}
        right = best_agreement(Counter((order[track][0], person) for track, person in given.items()))
        manner = "with hindsight" if hindsight else "as they come"
        print(f"{100 * right / len(order):.1f}% of {len(order)} tracks {manner}, at a threshold of {threshold}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="With pets, further flags go to `identify`.")
    parser.add_argument("data", choices=["pets", "market"])
    parser.add_argument("folder", type=Path, help="Market-1501, or vtest.avi with gt.txt, det.txt and people.txt")
    parser.add_argument("model", type=Path)
    parser.add_argument("--centre", action="store_true", help="centre Market's cameras on crops of unscored people")
    arguments, flags = parser.parse_known_args()
    if arguments.data == "pets":
        pets(arguments.folder, arguments.model, flags)
    else:
        market(arguments.folder, arguments.model, arguments.centre)


if __name__ == "__main__":
    main()
