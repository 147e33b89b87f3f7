"""Embeddings to search, each with a source: any text, such as a track's id. Times are in seconds since 1970."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reid_engine import _native
from reid_engine._embeddings import rows_of_features

Cameras = str | Sequence[str]


class Match(NamedTuple):
    source: str
    similarity: float


class Row(NamedTuple):
    """A row that was found, or that was listed and so has NaN for its similarity.

    `visit` is when its track began and ended, if it is one of a few rows that stand for all of it.
    """

    source: str
    similarity: float
    camera: str | None
    time: float | None
    visit: tuple[float, float] | None
    track: int | None
    gallery: Path | None


def among(cameras: Cameras, start: float | None, end: float | None) -> tuple[list[str], float | None, float | None]:
    return [cameras] if isinstance(cameras, str) else list(cameras), start, end


def for_each(values: Any, count: int, name: str) -> list[Any]:
    """One value for all rows, or one for each."""
    each = [values] * count if values is None or np.isscalar(values) else list(values)
    if len(each) != count:
        raise ValueError(f"{len(each)} {name} need rows of their own, and there are {count}")
    return each


class Gallery:
    """From `Engine.gallery`. Threads may share it. People in its engine's policy are never found, added or saved."""

    def __init__(self, gallery: _native.Gallery, dimension: int) -> None:
        self._gallery, self._dimension = gallery, dimension

    def __len__(self) -> int:
        return self._gallery.size()

    def add(
        self,
        sources: str | Sequence[str],
        features: ArrayLike,
        *,
        camera: str | None = None,
        times: ArrayLike | None = None,
        tracks: ArrayLike | None = None,
    ) -> int:
        """Adds unit-length rows, and returns how many the policy let in. A source, time or track may serve them all.

        If any row is not a unit-length embedding, such as a rejected box's zeros, none is added.
        """
        rows, count = rows_of_features(features, self._dimension)
        ids = [None if track is None else int(track) for track in for_each(tracks, count, "tracks")]
        labels = zip(for_each(sources, count, "sources"), for_each(times, count, "times"), ids, strict=True)
        return self._gallery.add(list(labels), camera, rows)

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

    def find(
        self,
        features: ArrayLike,
        top: int = 10,
        *,
        cameras: Cameras = (),
        start: float | None = None,
        end: float | None = None,
        min_similarity: float | None = None,
        rerank: bool = False,
    ) -> list[list[Row]]:
        """As `search`, among the rows of some cameras and times. Of a track's rows, only the best is given.

        With `rerank`, the best thousand are put in order again by their k-reciprocal neighbours.
        """
        queries, _ = rows_of_features(features, self._dimension)
        found = self._gallery.find(queries, (top, among(cameras, start, end), min_similarity, rerank))
        return [[Row(*row) for row in rows] for rows in found]

    def rows(self, *, cameras: Cameras = (), start: float | None = None, end: float | None = None) -> list[Row]:
        """The rows of some cameras and times, or all, in the order that they were added."""
        return [Row(*row) for row in self._gallery.rows(among(cameras, start, end))]

    def expire(self, before: float, *, cameras: Cameras = ()) -> int:
        """Removes the rows from before a time, and returns how many there were. The file does not change.

        A row with no time counts from when it was first saved.
        """
        return self._gallery.expire(before, among(cameras, None, None))


class Archive:
    """From `Engine.archive`: a folder of galleries, which are read one at a time. A gallery that fails is an error."""

    def __init__(self, service: _native.Service, path: str | PathLike[str]) -> None:
        self._service, self._path = service, path

    def files(self) -> list[Path]:
        """Its galleries as they are now, each of which `Engine.gallery` opens."""
        return _native.archive_files(self._path)

    def find(
        self,
        features: ArrayLike,
        top: int = 10,
        *,
        cameras: Cameras = (),
        start: float | None = None,
        end: float | None = None,
        min_similarity: float | None = None,
        rerank: bool = False,
    ) -> list[list[Row]]:
        """As `Gallery.find`."""
        queries, _ = rows_of_features(features, self._service.dimension())
        wanted = (top, among(cameras, start, end), min_similarity, rerank)
        return [[Row(*row) for row in rows] for rows in self._service.find_in_archive(self._path, queries, wanted)]

    def expire(self, before: float, *, cameras: Cameras = (), dry_run: bool = False) -> int:
        """As `Gallery.expire`, but it rewrites the files, each whole or not at all, and deletes those left empty."""
        return _native.expire_archive(self._path, before, among(cameras, None, None), dry_run)
