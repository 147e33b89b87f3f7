"""Rows with cameras and times, archives, and enrolling people."""

import json

import numpy as np
import pytest
from conftest import PEOPLE, run_tool

from reid_engine import Engine, FormatError, Frame, PolicyError


@pytest.fixture
def folder(engine, expected, tmp_path):
    """The first person at the gate and in the yard, and the second at the gate."""
    for camera, people, start in (("gate", [0, 0, 1], 100), ("yard", [0], 200)):
        gallery = engine.gallery()
        gallery.add(camera, expected[people], camera=camera, times=start + np.arange(len(people)), tracks=people)
        gallery.save(tmp_path / f"{camera}.safetensors")
    return tmp_path


def test_rows_are_listed_filtered_and_expired(engine, expected, folder):
    gallery = engine.gallery(folder / "gate.safetensors")
    assert [(row.time, row.track) for row in gallery.rows(start=101)] == [(101, 0), (102, 1)]
    assert gallery.rows(cameras="yard") == [] and len(gallery.search(expected[0])[0]) == 3
    assert [row.time for row in gallery.find(expected[0])[0]] == [100, 102]
    assert [row.time for row in gallery.find(expected[0], 1, start=101)[0]] == [101]
    assert len(gallery.find(expected[0], min_similarity=0.99)[0]) == 1
    assert (gallery.expire(102, cameras=["yard"]), gallery.expire(102), len(gallery)) == (0, 2, 1)


def test_an_archive_is_searched_and_expired(engine, expected, folder, policy):
    archive = engine.archive(folder)
    assert [row.gallery for row in archive.find(expected[0], 2)[0]] == archive.files()
    [first, *_] = json.loads(run_tool("search", folder, PEOPLE[0], "--camera", "yard", "--json"))["matches"]
    assert (first["time"], first["track"]) == ("1970-01-01T00:03:20.000Z", 0)
    assert [row.track for row in Engine(device="cpu", policy=policy).archive(folder).find(expected[0])[0]] == [1]
    assert (archive.expire(150, dry_run=True), archive.expire(150)) == (3, 3)
    assert archive.files() == [folder / "yard.safetensors"]
    (folder / "broken.safetensors").write_bytes(b"nothing")
    with pytest.raises(FormatError, match="broken"):
        archive.find(expected)


def test_people_are_enrolled_and_removed(scene, tmp_path):
    engine, path, (pixels, boxes) = Engine(device="cpu"), tmp_path / "policy.safetensors", scene
    with pytest.raises(PolicyError, match="no threshold"):
        engine.enrol(path, "first", Frame(pixels, boxes[:1], "rgb"))
    with pytest.raises(ValueError, match="outside the frame"):
        engine.enrol(path, "first", Frame(pixels, [boxes[0], [900, 0, 950, 99]], "rgb"), threshold=0.9)
    assert not path.exists()
    assert engine.enrol(path, "first", Frame(pixels, [boxes[0], boxes[0] + 1], "rgb"), threshold=0.9) == 1
    assert engine.embed(Frame(*scene, "rgb", domain="cuhk03")).statuses == ["suppressed", "ok"]
    engine.remove_person(path, "first")
    assert engine.embed(Frame(*scene, "rgb")).statuses == ["ok", "ok"]
