"""OpenCV's `resize` of 8-bit images, in its own fixed-point arithmetic."""

import numpy as np
from numpy.typing import NDArray

ONE = 2048
CUBIC_A = np.float32(-0.75)


def _taps(length: int, outputs: int, cubic: bool, horizontal: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Indices and integer weights, each as [outputs, taps]."""
    position = ((np.arange(outputs) + 0.5) * (length / outputs) - 0.5).astype(np.float32)
    first = np.floor(position)
    t = position - first
    if cubic:
        a, u = CUBIC_A, 1 - t
        weights = [
            ((a * (t + 1) - 5 * a) * (t + 1) + 8 * a) * (t + 1) - 4 * a,
            ((a + 2) * t - (a + 3)) * t * t + 1,
            ((a + 2) * u - (a + 3)) * u * u + 1,
        ]
        weights.append(1 - weights[0] - weights[1] - weights[2])
    else:
        if horizontal:
            t[(first < 0) | (first >= length - 1)] = 0
        weights = [1 - t, t]
    indices = first.astype(np.int64)[:, None] + np.arange(len(weights)) - cubic
    return indices.clip(0, length - 1), np.rint(np.stack(weights, axis=1) * ONE).astype(np.int64)


def opencv_resize(pixels: NDArray[np.uint8], height: int, width: int, cubic: bool) -> NDArray[np.uint8]:
    """INTER_LINEAR or INTER_CUBIC of [rows, columns, 3]."""
    columns, across = _taps(pixels.shape[1], width, cubic, horizontal=True)
    rows, down = _taps(pixels.shape[0], height, cubic, horizontal=False)
    sums, down = (pixels[:, columns] * across[..., None]).sum(2)[rows], down[..., None, None]
    rounded = ((down * sums).sum(1) + (1 << 21)) >> 22 if cubic else ((down * (sums >> 4) >> 16).sum(1) + 2) >> 2
    return rounded.clip(0, 255).astype(np.uint8)
