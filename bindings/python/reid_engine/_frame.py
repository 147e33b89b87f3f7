"""A picture with a detector's boxes, and the checks that make it safe to hand to the engine."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from reid_engine._plane import Array, Plane, plane_of

Format = Literal["rgb", "bgr", "rgba", "bgra", "nv12", "i420"]
Matrix = Literal["bt601", "bt709"]
Range = Literal["limited", "full"]
Pixels = Array | Sequence[Array]

# DLPack's name for CUDA's default stream, and the driver's too.
DEFAULT_STREAM = 1


@dataclass(frozen=True, eq=False)
class Frame:
    """A picture, and the boxes to embed from it.

    `pixels` is a uint8 NumPy array or DLPack tensor; one on the engine's GPU is read in place. Its shape is (H, W, 3)
    or (H, W, 4). For "nv12" and "i420", which need `matrix` and `range`, it is (H * 3 / 2, W) or a tuple of planes.

    `boxes` has a row of x1, y1, x2, y2 for each person, in pixels; None is the whole picture. `domain` names one of the
    model's domains. `stream` is the handle of a CUDA stream to wait on, in place of the default stream.
    """

    pixels: Pixels
    boxes: ArrayLike | None
    format: Format
    _: KW_ONLY
    matrix: Matrix | None = None
    range: Range | None = None
    domain: str | None = None
    stream: int | None = None


class Described:
    """A frame as the native module reads it, which keeps its pixels alive."""

    def __init__(self, frame: Frame) -> None:
        if frame.format not in get_args(Format):
            raise ValueError(f"the format is {frame.format!r}, but must be one of {get_args(Format)}")
        self.format, self.matrix, self.range, self.domain = frame.format, frame.matrix, frame.range, frame.domain
        self.stream = frame.stream or DEFAULT_STREAM
        self.owners = (yuv_planes if frame.format in ("nv12", "i420") else packed_planes)(frame, self.stream)
        self.planes = [(plane.address, plane.pitch) for plane in self.owners]
        self.height, self.width = self.owners[0].shape[:2]
        self.boxes = [[0, 0, self.width, self.height]] if frame.boxes is None else rows_of(frame.boxes)

        memories = {plane.memory for plane in self.owners}
        if "gpu" in memories and len(memories) > 1:
            raise ValueError("a frame has planes both in host memory and on the GPU")
        self.memory = memories.pop() if len(memories) == 1 else "host"


def rows_of(boxes: ArrayLike) -> list[list[float]]:
    # `tolist` fetches a detector's output from the GPU too.
    rows = np.asarray(boxes.tolist() if hasattr(boxes, "tolist") else boxes, np.float64)
    if rows.shape != (0,) and rows.shape[1:] != (4,):
        raise ValueError(f"boxes must have the shape (N, 4), as x1, y1, x2, y2, not {rows.shape}")
    return rows.tolist()


def packed_planes(frame: Frame, stream: int) -> list[Plane]:
    plane, channels = plane_of(frame.pixels, stream), len(frame.format)
    if plane.shape[2:] != (channels,):
        raise ValueError(f"{frame.format} pixels must have the shape (H, W, {channels}), not {plane.shape}")
    return [plane]


def yuv_planes(frame: Frame, stream: int) -> list[Plane]:
    is_nv12 = frame.format == "nv12"
    if not isinstance(frame.pixels, tuple | list):
        return split(plane_of(frame.pixels, stream, padded=is_nv12), is_nv12)
    planes = [plane_of(pixels, stream) for pixels in frame.pixels]
    if planes and len(planes[0].shape) == 2:
        down, across = ((side + 1) // 2 for side in planes[0].shape)
        chroma = [(down, 2 * across)] if is_nv12 else [(down, across)] * 2
        if [(plane.shape[0], plane.row_bytes) for plane in planes[1:]] == chroma:
            return planes
    needed = "(H, W) and (H / 2, W / 2, 2)" if is_nv12 else "(H, W) and twice (H / 2, W / 2)"
    raise ValueError(f"{frame.format} planes must have the shapes {needed}, not {[plane.shape for plane in planes]}")


def split(whole: Plane, is_nv12: bool) -> list[Plane]:
    """The planes of one array that holds them all, as OpenCV and PyAV give it."""
    if len(whole.shape) != 2 or whole.shape[0] % 3 or whole.shape[1] % 2:
        raise ValueError(f"YUV pixels must have the shape (H * 3 / 2, W), with H and W even, not {whole.shape}")
    height, width = whole.shape[0] // 3 * 2, whole.shape[1]
    luma, chroma = replace(whole, shape=(height, width)), whole.address + height * whole.pitch
    if is_nv12:
        return [luma, replace(whole, address=chroma, shape=(height // 2, width))]
    u = replace(whole, address=chroma, pitch=width // 2, shape=(height // 2, width // 2))
    return [luma, u, replace(u, address=chroma + height * width // 4)]
