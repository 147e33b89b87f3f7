"""Lays out Market-1501 for a forgetting trial, as links: `forget.csv` to train on and enrol, and `test/` to score."""

import argparse
import csv
import random
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--forgotten", type=int, default=25, help="test people to forget")
    parser.add_argument("--others", type=int, default=725, help="test people to keep")
    arguments = parser.parse_args()
    market, output = arguments.market.resolve(), arguments.output
    people = sorted({path.name[:4] for path in (market / "query").glob("*.jpg")})
    chosen = random.Random(0).sample(people, len(people))[: arguments.forgotten + arguments.others]

    for part in ("query", "bounding_box_test"):
        (output / "test" / part).mkdir(parents=True)
        for path in (market / part).glob("*.jpg"):
            if path.name[:4] in chosen:
                (output / "test" / part / path.name).symlink_to(path)
    with (output / "forget.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "person", "camera"])
        for person in chosen[: arguments.forgotten]:
            # Every other gallery image. `eval --forget` leaves the enrolled ones out.
            for path in sorted((output / "test/bounding_box_test").glob(f"{person}_*"))[::2]:
                rows.writerow([path.relative_to(output), person, path.name[6]])


if __name__ == "__main__":
    main()
