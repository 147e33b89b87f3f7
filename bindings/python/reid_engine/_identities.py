"""One lasting id for each person, across returns and cameras."""

from os import PathLike
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reid_engine import _native
from reid_engine._embeddings import Embeddings, rows_of_features
from reid_engine._frame import rows_of


class Identity(NamedTuple):
    """`person` is None while the track has too little evidence, or if it shows someone whom the policy forgets.

    `track` is the tracker's id. A box that had none gets its track's from -2 downwards.
    """

    track: int
    person: int | None
    suppressed: bool


class Visit(NamedTuple):
    """A track that has ended, or the part of one that showed one person."""

    camera: str
    first: float
    last: float
    track: int
    person: int | None
    suppressed: bool


class IdentityStatistics(NamedTuple):
    """`people` and `tracks` are those held now. `threshold` is None while it is still being measured."""

    people: int
    tracks: int
    new_people: int
    returns: int
    splits: int
    threshold: float | None


class Identities:
    """From `Engine.identities`. Threads may share it. People in its engine's policy get no id and are never saved."""

    def __init__(self, identities: _native.Identities, dimension: int) -> None:
        self._identities, self._dimension = identities, dimension

    def update(
        self,
        camera: str,
        time: float,
        tracks: ArrayLike | None,
        features: Embeddings | ArrayLike,
        boxes: ArrayLike | None = None,
    ) -> list[Identity]:
        """Takes everyone in one frame of a camera, and says whom each shows. Call it for empty frames too.

        `time` is in seconds since 1970. `tracks` has the tracker's id for each row of `features`. Where it is -1, or
        if it is None, the rows are linked into tracks by their `boxes` of x1, y1, x2, y2. A row of zeros only says
        that its track goes on. Give the `Embeddings` themselves, so that a suppressed box counts against its track.
        """
        values = features.features if isinstance(features, Embeddings) else features
        rows, count = rows_of_features(values, self._dimension) if np.size(values) else (b"", 0)
        statuses = features.statuses if isinstance(features, Embeddings) else ["ok"] * count
        given = np.full(count, -1) if tracks is None else np.ravel(tracks)
        areas: list[list[float]] | list[None] = [None] * count if boxes is None else rows_of(boxes)
        if not len(given) == len(areas) == count:
            raise ValueError(f"there are {count} rows of features, {len(given)} tracks and {len(areas)} boxes")
        # Trackers often return their ids in an array of floats.
        if any(track != int(track) for track in given):
            raise ValueError("a track's id must be a whole number")
        seen = [(int(given[row]), statuses[row] == "suppressed", areas[row]) for row in range(count)]
        return [Identity(*found) for found in self._identities.update(camera, time, seen, rows)]

    def take_visits(self) -> list[Visit]:
        """The visits that have ended and been decided since the last call. Only the latest 50,000 are kept for it."""
        return self._visits(settle=False)

    def settle(self) -> list[Visit]:
        """Ends every track, gives a person to those that have none, and returns the visits that were not taken yet."""
        return self._visits(settle=True)

    def _visits(self, settle: bool) -> list[Visit]:
        return [Visit(camera, first, last, *found) for camera, first, last, found in self._identities.visits(settle)]

    def save(self, path: str | PathLike[str], *, reserved_ids: int = 0) -> None:
        """Writes the people, whole or not at all.

        Whoever opens the file skips the next `reserved_ids`, so a crash before the next save gives no id twice.
        """
        self._identities.save(path, reserved_ids)

    def statistics(self) -> IdentityStatistics:
        """What it has done, and how much it holds."""
        return IdentityStatistics(*self._identities.statistics())
