"""`identify`, with the starter model on drawn people."""

import csv
import io
import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from scenes import cast, encode, film, names_in, needs_ffmpeg
from test_boxes import Page

GATE = [(0, 1, 0, range(1, 5)), (1, 2, 2, range(1, 5)), (2, 3, 1, range(20, 24)), (0, 4, 3, range(21, 25))]
YARD = [(3, 1, 0, range(1, 4)), (1, 2, 2, range(2, 5))]
THRESHOLD = ("--threshold", 0.75)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    cameras = {"gate": (GATE, True), "yard": (YARD, True), "loose": (GATE, False)}
    return {name: film(folder / f"09:00 {name}", *scene) for name, scene in cameras.items()}


@pytest.fixture
def identify(tool, tmp_path):
    def run(*arguments, status=0):
        return tool.run("identify", *arguments, "--device", "cpu", cwd=tmp_path, status=status)

    return run


def people_of(text):
    """The ids that each track was given, in order."""
    tracks = defaultdict(list)
    for row in csv.DictReader(io.StringIO(text)):
        given = tracks[row["camera"], int(row["id"])]
        given += [row["person"]] * (given[-1:] != [row["person"]])
    return {track: " ".join(given) for track, given in tracks.items()}


def test_people_keep_their_ids_across_returns_and_cameras(identify, site, tmp_path):
    identify(f"gate={site['gate']}", f"yard={site['yard']}", *THRESHOLD, "-o", "people.csv", "--html", "people.html")
    text = (tmp_path / "people.csv").read_text()
    assert text.startswith("camera,frame,id,person,left,top,width,height\ngate,1,1,1,2.0,9.0,64.0,128.0\n")
    gate = {("gate", 1): "1", ("gate", 2): "2", ("gate", 3): "4", ("gate", 4): "1"}
    assert people_of(text) == gate | {("yard", 1): "3", ("yard", 2): "2"} and len(text.splitlines()) == 1 + 16 + 6
    assert len(Page(tmp_path / "people.html").pictures) == 3 * 6
    assert "4 people in 6 visits" in (tmp_path / "people.html").read_text()


def test_boxes_with_no_ids_are_linked_first(identify, site):
    for flags in ([], ["--every", 2]):
        found = people_of(identify(f"gate={site['loose']}", *THRESHOLD, *flags).stdout)
        assert found == {("gate", 1): "1", ("gate", 2): "2", ("gate", 3): "3", ("gate", 4): "1"}


def test_with_no_threshold_one_is_measured_from_people_who_are_apart(identify, site, tmp_path):
    result = identify(f"gate={site['gate']}")
    assert "from only 7 pairs" in result.stderr and people_of(result.stdout)["gate", 4] == "1"
    result = identify(film(tmp_path / "alone", [(0, 1, 0, range(1, 3)), (0, 2, 0, range(4, 6))]))
    assert "nobody is matched" in result.stderr and people_of(result.stdout) == {("frames", 1): "1", ("frames", 2): "2"}


def test_a_track_that_changes_hands_is_split(identify, tmp_path):
    swapped = [(0, 1, 0, range(1, 25)), (1, 1, 0, range(25, 50)), (1, 2, 2, range(1, 25)), (0, 2, 2, range(25, 50))]
    camera = "gate=" + film(tmp_path / "swap", swapped)
    text = identify(camera, *THRESHOLD, "--every", 4).stdout
    assert people_of(text) == {("gate", 1): "1 2", ("gate", 2): "2 1"}
    assert "gate,24,1,1," in text and "gate,25,1,2," in text


def test_live_ids_wait_for_evidence(identify, tmp_path):
    camera = "gate=" + film(tmp_path / "back", [(0, 1, 0, range(1, 37)), (0, 2, 2, range(38, 50))])
    text = identify(camera, *THRESHOLD, "--every", 4, "--live").stdout
    assert people_of(text) == {("gate", 1): " 1", ("gate", 2): " 1"}
    # A new person takes nine embeddings, and a known one three.
    assert all(row in text for row in ("gate,32,1,,", "gate,33,1,1,", "gate,45,2,,", "gate,46,2,1,"))


def test_people_are_remembered_between_runs_until_their_time_is_up(identify, site, tmp_path):
    def run(camera, start):
        flags = ["--people", "people.safetensors", "--start", start, "--forget-after", "2h", *THRESHOLD]
        return list(people_of(identify(f"gate={site[camera]}", *flags).stdout).values())

    assert run("gate", "2026-03-01T09:00Z") == ["1", "2", "3", "1"]
    assert (tmp_path / "people.safetensors").stat().st_mode & 0o777 == 0o600
    assert run("gate", "2026-03-01T09:00Z") == ["1", "2", "3", "1"]
    assert run("yard", "2026-03-01T11:30+01:00") == ["4", "2"]
    assert run("gate", "2026-03-01T12:00Z") == ["5", "2", "6", "5"]


def test_a_mistyped_frame_does_not_have_everyone_forgotten(identify, site, tmp_path):
    frames, boxes = site["yard"].split(":/")
    (tmp_path / "typo.txt").write_text(Path(f"/{boxes}").read_text() + "4000000000,9,1,1,64,128\n")
    flags = ["--people", "people.safetensors", *THRESHOLD]
    assert "there is no frame 4000000000" in identify(f"yard={frames}:typo.txt", *flags, status=1).stderr
    assert "0 new people" in identify(f"yard={site['yard']}", *flags).stderr


def test_forgotten_people_have_no_rows_and_are_not_kept(tool, identify, site, tmp_path):
    flags = [f"gate={site['gate']}", "--people", "people.safetensors", *THRESHOLD]
    identify(*flags)
    # This catches only one of the two views that each of the person's tracks has.
    cast()[0][0].save(tmp_path / "them.png")
    tool.run("forget", "add", "policy", "them", "them.png", "--threshold", 0.99, "--device", "cpu", cwd=tmp_path)
    result = identify(*flags, "--forget", "policy", "--html", "people.html")
    assert people_of(result.stdout) == {("gate", 2): "2", ("gate", 3): "3"}
    assert len(Page(tmp_path / "people.html").pictures) == 3 * 2

    tool.run("forget", "add", "policy", "them", "them.png", "--threshold", 0.8, "--device", "cpu", cwd=tmp_path)
    identify(f"yard={site['yard']}", *flags[1:], "--forget", "policy")
    found = tool.json("search", "people.safetensors", "them.png", "--top", 99, "--device", "cpu", cwd=tmp_path)
    assert {match["source"] for match in found["matches"]} == {"person 2", "person 3", "person 4"}


@needs_ffmpeg
def test_json_has_the_times_of_the_videos_frames(identify, tmp_path):
    film(tmp_path, YARD)
    camera = f'Hof, "Süd" <1>={encode(tmp_path, rate=4)}:boxes.txt'
    rows = list(map(json.loads, identify(camera, "--start", "2026-03-01T09:00Z", "--json").stdout.splitlines()))
    box = {"frame": 4, "id": 2, "box": [185, 9, 64, 128], "person": 2}
    assert rows[-1] == {"camera": 'Hof, "Süd" <1>', "time": "2026-03-01T09:00:00.750Z", **box}
    assert ('Hof, "Süd" <1>', 1) in people_of(identify(camera, "--html", "page.html").stdout)
    assert "<1>" not in (tmp_path / "page.html").read_text()


def test_mistakes_are_refused_and_change_nothing(tool, identify, site, model, tmp_path):
    gate = f"gate={site['gate']}"
    identify(gate, "--people", "people.safetensors", *THRESHOLD)
    tool.run("embed", site["gate"].split(":/")[0], "-m", model, "--device=cpu", "-o", tmp_path / "gallery.safetensors")
    (tmp_path / "mine.csv").write_text("a,b\n")
    shutil.copy(model, tmp_path / "model.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if not path.name.startswith(".")}
    for arguments, words in [
        (["gate=clip.mp4"], "expected NAME=VIDEO:BOXES"),
        (["gate=clip.mp4:boxes.txt"], "clip.mp4: No such file"),
        ([f"@SUM(1)={site['gate']}"], "starts with a letter or a digit"),
        ([gate, gate], 'two cameras are called "gate"'),
        ([gate, "-o", "mine.csv"], "not a list of rows from `identify`"),
        ([gate, "-o", "people.npy"], "must end in .csv or .jsonl"),
        ([gate, "--threshold", 75], "must be from -1 to 1"),
        ([gate, "--forget-after", "soon"], "a length of time"),
        ([gate, "--people", "people.safetensors", "-m", model], "made by another model"),
        ([gate, "--people", "gallery.safetensors", "-m", model], "not one of the people"),
        ([gate, "--people", "model.safetensors"], "not a reid-engine-gallery"),
    ]:
        assert words in identify(*arguments, status=2).stderr
    assert {path: path.read_bytes() for path in before} == before
    assert len([name for name in names_in(tmp_path) if not name.startswith(".")]) == len(before)
