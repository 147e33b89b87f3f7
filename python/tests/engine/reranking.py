"""k-reciprocal re-ranking from the paper's equations, on whole matrices."""

import numpy as np


def reranked_distances(rows, k1=20, k2=6, share=0.3):
    """Between all of `rows`, which are the queries and the gallery together."""
    distances = np.maximum(2 - 2 * rows @ rows.T, 0)
    distances /= distances.max(axis=1, keepdims=True)
    ranks = distances.argsort(axis=1).argsort(axis=1)
    wide, narrow = ((ranks <= k) & (ranks <= k).T for k in (k1, k1 // 2))
    mostly_shared = wide & (3 * (wide.astype(int) @ narrow.T) > 2 * narrow.sum(axis=1))
    weights = np.exp(-distances) * (wide | (mostly_shared.astype(int) @ narrow > 0))
    weights = (ranks < k2) @ (weights / weights.sum(axis=1, keepdims=True)) / k2
    jaccard = [1 - np.minimum(row, weights).sum(axis=1) / np.maximum(row, weights).sum(axis=1) for row in weights]
    return (1 - share) * np.array(jaccard) + share * distances
