"""The calls that trackers expect of a ReID model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reid_engine._frame import Format, Frame, Matrix, Pixels, Range

if TYPE_CHECKING:
    from reid_engine._engine import Engine

Missing = Literal["zeros", "random"]


class Detections(Protocol):
    """As the supervision package has them."""

    @property
    def xyxy(self) -> ArrayLike: ...


@dataclass(frozen=True)
class Extractor:
    """From `Engine.extractor`."""

    engine: "Engine"
    format: Format
    matrix: Matrix | None
    range: Range | None
    domain: str | None
    missing: Missing = "zeros"

    def __post_init__(self) -> None:
        if self.missing not in get_args(Missing):
            raise ValueError(f"`missing` is {self.missing!r}, but must be one of {get_args(Missing)}")

    def __call__(self, boxes: ArrayLike, frame: Pixels) -> NDArray[np.float32]:
        """A row for each box of x1, y1, x2, y2. A box that has no embedding gets one that matches nobody."""
        whole = Frame(frame, boxes, self.format, matrix=self.matrix, range=self.range, domain=self.domain)
        found = self.engine.embed(whole)
        if self.missing == "random" and not found.ok.all():
            # Drawn afresh each time, so that a suppressed person does not even match themselves.
            rows = np.random.default_rng().standard_normal(found.features[~found.ok].shape)
            found.features[~found.ok] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return found.features

    # BoxMOT's name for the call.
    get_features = __call__

    def extract_embeddings(self, detections: Detections, frame: Pixels) -> NDArray[np.float32]:
        """The same call, as Roboflow's trackers make it."""
        return self(detections.xyxy, frame)
