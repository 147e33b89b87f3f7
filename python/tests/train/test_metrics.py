import numpy as np
import pytest

from reid_train.errors import InputError
from reid_train.metrics import score


def fan(count):
    """Gallery rows of unequal lengths, in falling order of their cosine with [1, 0]."""
    angles = 0.1 * np.arange(count)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.arange(1, count + 1)[:, None]


def test_matches_at_ranks_one_three_and_six():
    scores = score([[1, 0]], [7], [1], fan(6), [7, 0, 7, 0, 0, 7], [2] * 6)
    assert scores == pytest.approx({"rank1": 100, "rank5": 100, "rank10": 100, "mAP": 72.222, "mINP": 50}, abs=1e-3)


def test_own_camera_matches_are_ignored_and_unmatched_queries_skipped():
    scores = score([[1, 0], [1, 0]], [7, 8], [1, 1], fan(7), [7, 8, 0, 0, 0, 0, 7], [1, 1, 1, 2, 2, 2, 2])
    assert scores == pytest.approx({"rank1": 0, "rank5": 0, "rank10": 100, "mAP": 100 / 6, "mINP": 100 / 6})


def test_no_match_at_all_is_an_error():
    with pytest.raises(InputError, match="no query has a match"):
        score([[1, 0]], [7], [1], fan(2), [7, 8], [1, 2])
