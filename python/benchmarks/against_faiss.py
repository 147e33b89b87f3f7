"""Times a gallery's top-10 beside FAISS's flat index, on the CPU. It needs `faiss-cpu` and the `reid_engine` wheel."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import faiss
import numpy as np
from numpy.typing import NDArray
from reid_engine import Engine

TOP = 10
ROWS_AT_ONCE = 50_000


def unit_rows(random: np.random.Generator, count: int, dimension: int) -> NDArray[np.float32]:
    rows = random.random((count, dimension), np.float32) - 0.5
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def seconds(work: Callable[[], object]) -> float:
    # The other side's threads spin for a while after their work.
    time.sleep(0.2)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 8, 30, 256])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()

    engine, random = Engine(device="cpu"), np.random.default_rng(0)
    gallery, index = engine.gallery(), faiss.IndexFlatIP(engine.dimension)
    for start in range(0, arguments.rows, ROWS_AT_ONCE):
        rows = unit_rows(random, min(ROWS_AT_ONCE, arguments.rows - start), engine.dimension)
        gallery.add([str(start + row) for row in range(len(rows))], rows)
        index.add(rows)

    print(
        f"{len(gallery)} rows of {engine.dimension}; FAISS {faiss.__version__}, {faiss.omp_get_max_threads()} threads"
    )
    print("queries  gallery ms  FAISS ms  ratio  same rows")
    for count in arguments.queries:
        queries = unit_rows(random, count, engine.dimension)
        ours, theirs = partial(gallery.search, queries, TOP), partial(index.search, queries, TOP)
        same = np.mean(np.array([[int(match.source) for match in matches] for matches in ours()]) == theirs()[1])
        turns = [(seconds(ours), seconds(theirs)) for _ in range(arguments.turns)]
        our_time, their_time = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
        print(f"{count:7}  {our_time:10.1f}  {their_time:8.1f}  {our_time / their_time:5.2f}  {same:9.1%}")


if __name__ == "__main__":
    main()
