"""What a call returns: one slot for each box, in order."""

from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

Status = Literal["ok", "empty", "inverted", "not_finite", "outside", "suppressed", "overflow"]


@dataclass(frozen=True, eq=False)
class Embeddings:
    """`features` has a unit-length row for each box whose status is "ok", and zeros for the others."""

    features: NDArray[np.float32]
    statuses: list[Status]

    @property
    def ok(self) -> NDArray[np.bool_]:
        """A mask of the boxes that have an embedding."""
        return np.array([status == "ok" for status in self.statuses], np.bool_)

    def __len__(self) -> int:
        return len(self.statuses)


def embeddings_of(rows: tuple[bytearray, list[str]], dimension: int) -> Embeddings:
    values, statuses = rows
    return Embeddings(np.frombuffer(values, np.float32).reshape(-1, dimension), cast(list[Status], statuses))


def rows_of_features(features: ArrayLike, dimension: int) -> tuple[bytes, int]:
    """As the native module takes them, and how many there are."""
    rows = np.atleast_2d(np.asarray(features, np.float32))
    if rows.shape[1:] != (dimension,):
        raise ValueError(f"features must have the shape (N, {dimension}), not {rows.shape}")
    return rows.tobytes(), len(rows)
