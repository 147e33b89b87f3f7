"""Lasting ids, counters, centred models, and the calls that trackers make."""

from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, run_tool

from reid_engine import Engine, Frame, Identity, Visit


def test_people_keep_their_ids_across_cameras_and_files(engine, scene, tmp_path):
    found, identities = engine.embed(Frame(*scene, "rgb")), engine.identities(threshold=0.8, evidence=1)
    given = [identities.update("gate", 100 + frame, np.array([7.0, 9.0]), found) for frame in range(3)]
    assert given[0] == [Identity(7, None, False), Identity(9, None, False)]
    assert [identity.person for identity in given[2]] == [1, 2]
    assert identities.update("gate", 200, [], []) == []
    assert identities.take_visits() == [Visit("gate", 100, 102, 7, 1, False), Visit("gate", 100, 102, 9, 2, False)]
    identities.save(tmp_path / "people.safetensors")

    later = engine.identities(tmp_path / "people.safetensors", threshold=0.8, hindsight=True)
    for features in (found.features[::-1], np.zeros_like(found.features)):
        assert [identity.track for identity in later.update("yard", 300, None, features, scene[1])] == [-2, -3]
    assert [visit.person for visit in later.settle()] == [2, 1]
    assert later.statistics() == (2, 0, 0, 2, 0, pytest.approx(0.8))


def test_mistakes_are_errors(engine, expected):
    identities = engine.identities()
    for arguments, words in [
        ((0, [1], expected), "2 rows of features, 1 tracks"),
        ((0, [1, 2.5], expected), "whole number"),
        ((0, [1, 2], 2 * expected), "unit-length"),
        ((0, [1, 2], expected[:, :9]), "must have the shape"),
        ((1.8e12, [1, 2], expected), "not a time in seconds"),
    ]:
        with pytest.raises(ValueError, match=words):
            identities.update("gate", *arguments)


def test_a_policy_reaches_identities_and_counters(scene, policy, expected):
    engine = Engine(device="cpu")
    identities = engine.identities(threshold=0.8, evidence=1)
    for frame in range(3):
        identities.update("gate", frame, [1, 2], expected)
    engine.set_policy(policy)
    assert identities.statistics().people == 1
    found = engine.embed([Frame(scene[0], [*scene[1], [0, 0, 0, 0]], "rgb"), Frame(scene[0], [], "rgb")])
    assert identities.update("yard", 9, [1, 2, 3], found) == [(1, None, True), (2, 2, False), (3, None, False)]
    counters = engine.counters()
    assert counters[:4] == (2, 1, 1, 1) and 0 < counters.mean_delay <= counters.longest_delay < counters.elapsed


def test_boxes_with_no_embedding_can_get_rows_that_match_nobody(scene, policy, expected):
    engine, boxes = Engine(device="cpu", policy=policy), np.array([*scene[1], [900, 0, 950, 99]])
    assert not engine.extractor("rgb")(boxes, scene[0])[[0, 2]].any()
    extract = engine.extractor("rgb", missing="random")
    first = extract.get_features(boxes, scene[0])
    second = extract.extract_embeddings(SimpleNamespace(xyxy=boxes), scene[0])
    assert np.array_equal(first[1], expected[1]) and np.array_equal(second[1], expected[1])
    rows = np.concatenate([first, second[[0, 2]], expected[:1]])
    assert rows.dtype == np.float32 and np.abs(rows @ rows.T - np.eye(6))[[0, 2, 3, 4]].max() < 0.35
    assert extract.extract_embeddings(SimpleNamespace(xyxy=np.empty((0, 4))), scene[0]).shape == (0, 512)
    with pytest.raises(ValueError, match="missing"):
        engine.extractor("rgb", missing="noise")


def test_a_centred_model_needs_a_camera_for_every_frame(scene, expected, tmp_path):
    crops, site = ROOT / "examples/crops", tmp_path / "site.safetensors"
    run_tool("adapt", "--centre", crops, crops, "--few-people", "--name", "gate", "-o", site)
    engine, plain = Engine(site, device="cpu"), Engine(site, device="cpu", centre=False)
    assert np.array_equal(plain.embed(Frame(*scene, "rgb")).features, expected)
    with pytest.raises(ValueError, match="one of its cameras"):
        engine.embed(Frame(*scene, "rgb"))
    gallery = engine.gallery()
    gallery.add(["a", "b"], centred := engine.embed(Frame(*scene, "rgb", domain="gate")).features)
    gallery.save(tmp_path / "gallery.safetensors")
    assert np.abs(centred - expected).max() > 0.01
    with pytest.raises(ValueError, match="its rows are centred"):
        plain.gallery(tmp_path / "gallery.safetensors")
