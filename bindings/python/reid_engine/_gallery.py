"""Embeddings to search, each with a source: any text, such as a track's id."""

from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

from numpy.typing import ArrayLike

from reid_engine import _native
from reid_engine._embeddings import rows_of_features


class Match(NamedTuple):
    source: str
    similarity: float


class Gallery:
    """From `Engine.gallery`. Threads may share it. People in its engine's policy are never found, added or saved."""

    def __init__(self, gallery: _native.Gallery, dimension: int) -> None:
        self._gallery, self._dimension = gallery, dimension

    def __len__(self) -> int:
        return self._gallery.size()

    def add(self, sources: str | Sequence[str], features: ArrayLike) -> int:
        """Adds unit-length rows, with a source for each or one for all, and returns how many the policy let in.

        If any row is not a unit-length embedding, such as a rejected box's zeros, none is added.
        """
        rows, count = rows_of_features(features, self._dimension)
        return self._gallery.add([sources] * count if isinstance(sources, str) else list(sources), rows)

    def remove(self, source: str) -> int:
        """Removes every row with this source, and returns how many there were."""
        return self._gallery.remove(source)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the gallery, whole or not at all."""
        self._gallery.save(path)

    def search(self, features: ArrayLike, top: int = 10) -> list[list[Match]]:
        """For each row of `features`, the `top` most similar rows, best first. It is exact."""
        queries, _ = rows_of_features(features, self._dimension)
        return [[Match(*found) for found in rows] for rows in self._gallery.search(queries, top)]
