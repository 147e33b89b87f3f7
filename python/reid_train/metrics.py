"""CMC, mAP and mINP by the Market-1501 protocol, written independently of the engine's scorer."""

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError


def score(
    query_features: ArrayLike,
    query_people: ArrayLike,
    query_cameras: ArrayLike,
    gallery_features: ArrayLike,
    gallery_people: ArrayLike,
    gallery_cameras: ArrayLike,
) -> dict[str, float]:
    """`rank1`, `rank5`, `rank10`, `mAP` and `mINP` in percent, by cosine. Drop junk images first.

    A query ignores its own person in its own camera, and is skipped if no match is left. Ties keep gallery order.
    """
    queries, gallery = (np.asarray(features, dtype=np.float64) for features in (query_features, gallery_features))
    gallery = gallery / np.linalg.norm(gallery, axis=1, keepdims=True)
    people, cameras = np.asarray(gallery_people), np.asarray(gallery_cameras)
    rows = []
    for similarities, person, camera in zip(
        queries @ gallery.T, np.asarray(query_people), np.asarray(query_cameras), strict=True
    ):
        counted = (people != person) | (cameras != camera)
        order = np.argsort(-similarities[counted], kind="stable")
        ranks = np.flatnonzero(people[counted][order] == person) + 1
        if len(ranks):
            precisions = np.arange(1, len(ranks) + 1) / ranks
            rows.append([ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, precisions.mean(), precisions[-1]])
    if not rows:
        raise InputError("no query has a match in another camera")
    return dict(zip(("rank1", "rank5", "rank10", "mAP", "mINP"), (100 * np.mean(rows, axis=0)).tolist(), strict=True))
