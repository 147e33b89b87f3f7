"""A folder of galleries: writing it, searching it, and keeping it."""

import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from reranking import reranked_distances
from scenes import cast, encode, film, names_in, needs_ffmpeg
from test_boxes import Page
from test_centre import version_of

from reid_train.figures import draw_market_layout

pytestmark = needs_ffmpeg

# The first person comes to the gate twice and to the yard once. Both clips' trackers count from 1.
CLIPS = {
    "gate": ("2026-03-01T09:00:00Z", [(0, 1, 0, range(1, 9)), (1, 2, 2, range(1, 7)), (0, 3, 1, range(21, 24))]),
    "yard": ("2026-03-01T12:00:00Z", [(2, 1, 0, range(1, 4)), (0, 2, 2, range(2, 5))]),
}


@pytest.fixture(scope="module")
def pristine(tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "archive/march").mkdir(parents=True)
    for camera, (start, visits) in CLIPS.items():
        film(folder / camera, visits), encode(folder / camera, rate=2)
        flags = ["--camera", camera, "--start", start, "--per-track=2", "-o", f"archive/march/{camera}.safetensors"]
        tool.run("embed", f"{camera}/clip.mkv", "--boxes", f"{camera}/boxes.txt", *flags, "--device=cpu", cwd=folder)
    cast()[0][0].save(folder / "query.png")
    return folder


@pytest.fixture
def site(pristine, tmp_path, monkeypatch):
    shutil.copytree(pristine, tmp_path / "site")
    monkeypatch.chdir(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def search(tool, site):
    def run(*flags, query="query.png", archive="archive", device="cpu", status=0):
        return tool.json("search", archive, query, *flags, "--device", device, "--no-verify", status=status)["matches"]

    return run


def visits(matches):
    return [(match["camera"], match["track"]) for match in matches]


def rows_in(tool, path):
    return [json.loads(line) for line in tool.run("gallery", "info", path, "--rows", "--json").stdout.splitlines()]


def test_each_visit_is_one_result_with_its_time(search, site):
    found = search("--html", "found.html")
    assert sorted(visits(found[:3])) == [("gate", 1), ("gate", 3), ("yard", 2)] and len(found) == 5
    [later] = [match for match in found if match["track"] == 3]
    assert later["visit"] == ["2026-03-01T09:00:10.000Z", "2026-03-01T09:00:11.000Z"]
    assert (later["time"], later["gallery"]) == ("2026-03-01T09:00:10.500Z", "archive/march/gate.safetensors")
    assert later["source"].startswith("gate/clip.mkv#frame=22&") and later["similarity"] == pytest.approx(1, abs=1e-4)
    assert len(Page(site / "found.html").pictures) == 1 + 5


def test_filters_apply_before_the_best_are_chosen(tool, model, site, device):
    def search(*flags):
        flags = ["archive", "query.png", "--top", 2, "-m", model, "--device", device, "--no-verify", *flags]
        return sorted(visits(tool.json("search", *flags, env=os.environ | {"TZ": "UTC-1"})["matches"]))

    tool.run("gallery", "reindex", "archive", "-m", model, "--device", "cpu")
    assert search("--camera", "yard") == [("yard", 1), ("yard", 2)]
    assert search("--from", "2026-03-01T09:00:03Z", "--to", "2026-03-01T12:00") == [("gate", 1), ("gate", 3)]
    # No row was taken in this moment, but one visit was going on.
    assert search("--from", "2026-03-01T09:00:03.1Z", "--to", "2026-03-01T09:00:03.2Z") == [("gate", 1)]
    assert search("--camera", "hall") == [] and len(search("--camera", "hall", "--camera", "gate")) == 2


def test_a_query_may_be_a_box_or_a_source(tool, search):
    found = search("--min-similarity", 0.75)
    assert len(found) == 3
    source = search()[-1]["source"]
    frame, box = source.split("#frame=")[1].split("&")[0], source.split("box=")[1]
    by_box = search("--frame", frame, "--box", box, query=source.split("#")[0])
    assert search(query=source) == by_box and by_box[0]["source"] == source
    assert search("--box", "2,9,64,128", query="gate/frames/0001.png")[0]["similarity"] > 0.9999
    assert "--frame" in tool.run("search", "archive", "gate/clip.mkv", "--box", box, "--device=cpu", status=2).stderr
    assert "cannot be found" in tool.run("search", "archive", "x" + source, "--device", "cpu", status=2).stderr


def test_one_bad_gallery_does_not_stop_a_search(tool, search, site, model):
    shutil.copy(model, "archive/model.safetensors")
    (site / "archive/.partial.safetensors").write_text("hidden")
    whole = search()
    (site / "archive/cut.safetensors").write_bytes((site / "archive/march/gate.safetensors").read_bytes()[:999])
    tool.run("embed", "query.png", "-m", model, "--device", "cpu", "-o", "archive/other.safetensors")
    result = tool.run("search", "archive", "query.png", "--device", "cpu", "--json", status=1)
    assert json.loads(result.stdout)["matches"] == whole
    assert "cut.safetensors: not a whole" in result.stderr and "gallery reindex" in result.stderr
    assert "no galleries" in tool.run("search", "gate", "query.png", status=2).stderr


def test_a_swapped_source_is_not_drawn_even_if_it_is_older(tool, site):
    shutil.copy("yard/clip.mkv", "gate/clip.mkv"), os.utime("gate/clip.mkv", (0, 0))
    result = tool.run("search", "archive", "query.png", "--html", "found.html", "--device", "cpu")
    assert "3 matches are not drawn" in result.stderr and len(Page(site / "found.html").pictures) == 1 + 2


def test_info_says_what_there_is(tool, site):
    found = tool.json("gallery", "info", "archive")
    assert (found["files"], found["rows"], found["models"][0]["dimension"]) == (2, 10, 512)
    span = {"from": "2026-03-01T12:00:00.000Z", "to": "2026-03-01T12:00:01.500Z"}
    assert found["cameras"][1] == {"name": "yard", "rows": 4, "visits": 2, **span}
    assert "gate: 6 rows, 3 visits" in tool.run("gallery", "info", "archive").stdout


def test_other_outputs_get_the_camera_and_the_time(tool, model, site):
    flags = [
        "yard/clip.mkv",
        "--boxes",
        "yard/boxes.txt",
        "--camera",
        "yard",
        "--start",
        "2026-03-01T09:00Z",
        "--fps",
        4,
    ]
    last = tool.records(model, *flags)[-1]
    assert (last["frame"], last["camera"], last["time"]) == (4, "yard", "2026-03-01T09:00:00.750Z")
    for _ in range(2):
        tool.run("embed", *flags, "-m", model, "--device", "cpu", "-o", "rows.npy")
    assert (site / "rows.csv").read_text().endswith(",64.0,128.0,yard,2026-03-01T09:00:00.750Z\n")
    tool.run("embed", *flags[:3], "-m", model, "--device", "cpu", "-o", "plain.safetensors")
    assert (version_of("plain.safetensors"), version_of("archive/march/yard.safetensors")) == ("1", "2")


def test_expire_drops_old_rows_and_empty_files(tool, site):
    before = rows_in(tool, "archive")
    flags = ["gallery", "expire", "archive", "--before", "2026-03-01T09:00:05Z"]
    assert tool.json(*flags, "--dry-run") == {"dropped": 4, "rows": 10} and rows_in(tool, "archive") == before
    untouched = Path("archive/march/yard.safetensors").stat()
    assert tool.json(*flags)["dropped"] == 4
    assert rows_in(tool, "archive") == [row for row in before if row["time"] > "2026-03-01T09:00:05"]
    assert Path("archive/march/yard.safetensors").stat().st_ino == untouched.st_ino
    tool.run("gallery", "expire", "archive", "--older-than", "1s", "--camera", "gate")
    assert names_in("archive/march") == ["yard.safetensors"]
    assert "give it a unit" in tool.run("gallery", "expire", "archive", "--older-than", "30", status=2).stderr


def test_rows_with_no_time_keep_their_own_ages_when_appended(tool, model, figures, tmp_path):
    gallery = tmp_path / "day.safetensors"
    append = ["-m", model, "--device", "cpu", "-o", gallery, "--append"]
    tool.run("embed", *figures[:2], *append)
    os.utime(gallery, (time.time() - 40 * 86400,) * 2)
    tool.run("embed", *figures[1:5], *append)
    assert version_of(gallery) == "1" and [row["source"] for row in rows_in(tool, gallery)] == [*map(str, figures[:5])]
    assert tool.json("gallery", "expire", gallery, "--older-than", "30d") == {"dropped": 2, "rows": 5}
    assert "another model" in tool.run("embed", figures[0], *append[2:], status=2).stderr
    assert (
        ".safetensors gallery" in tool.run("embed", figures[0], "--append", "-o", tmp_path / "a.npy", status=2).stderr
    )


def test_writers_that_append_at_once_lose_nothing(tool, model, figures, tmp_path):
    gallery, cameras = tmp_path / "day.safetensors", [f"camera {number}" for number in range(8)]
    append = ["-m", model, "--device", "cpu", "--threads", 1, "-o", gallery, "--append"]
    with ThreadPoolExecutor(len(cameras)) as writers:
        list(writers.map(lambda camera: tool.run("embed", *figures, "--camera", camera, *append), cameras))
    assert sorted(row["camera"] for row in rows_in(tool, gallery)) == sorted(cameras * len(figures))


def test_merge_keeps_every_row_and_every_visit(tool, search, site):
    def without_files(rows):
        return sorted(json.dumps({**row, "gallery": None}) for row in rows)

    rows, found = without_files(rows_in(tool, "archive")), without_files(search())
    merge = ["gallery", "merge", "archive", "-o", "archive/all.safetensors"]
    assert tool.json(*merge, "--dry-run") == {"rows": 10, "repeated": 0} and names_in("archive") == ["march"]
    tool.run(*merge)
    assert without_files(search()) == found
    assert tool.json(*merge, "--remove-inputs") == {"rows": 10, "repeated": 10} and names_in("archive/march") == []
    assert without_files(rows_in(tool, "archive")) == rows and without_files(search()) == found


def test_merge_refuses_what_cannot_be_one_gallery(tool, site, model):
    tool.run("embed", "query.png", "-m", model, "--device", "cpu", "-o", "other.safetensors")
    shutil.copy(model, "model.safetensors")
    for inputs, output, words in [
        (["archive", "other.safetensors"], "all.safetensors", "another model"),
        (["archive"], "model.safetensors", "not a reid-engine-gallery"),
    ]:
        assert words in tool.run("gallery", "merge", *inputs, "-o", output, "--remove-inputs", status=2).stderr
    assert len(rows_in(tool, "archive")) == 10 and not (site / "all.safetensors").exists()


def test_reindex_equals_embedding_again_and_loses_nothing_in_silence(tool, search, site, model):
    before, common = rows_in(tool, "archive"), ["-m", model, "--device", "cpu"]
    Path("yard/clip.mkv").rename("away.mkv")
    result = tool.run("gallery", "reindex", "archive", *common, "--json", status=1)
    assert json.loads(result.stdout)["missing"] == [
        {"source": "yard/clip.mkv", "rows": 4, "error": "its file cannot be found"}
    ]
    assert "yard.safetensors: it is left as it was" in result.stderr and rows_in(tool, "archive") == before
    shutil.copy("away.mkv", "yard/clip.mkv")
    assert "--trust-changed" in tool.run("gallery", "reindex", "archive", *common, status=1).stderr
    assert tool.json("gallery", "reindex", "archive", *common, "--trust-changed")["unchanged"] == 1
    assert rows_in(tool, "archive") == before
    for row in before[::3]:
        assert search("-m", model, query=row["source"])[0]["similarity"] == pytest.approx(1, abs=1e-6)

    Path("yard/clip.mkv").unlink()
    tool.run("gallery", "reindex", "archive", "-o", "new", "--device", "cpu", status=1)
    assert [row["source"] for row in rows_in(tool, "new")] == [row["source"] for row in before[:6]]
    assert rows_in(tool, "archive") == before


@pytest.mark.parametrize(
    "command",
    [
        "gallery merge archive -o archive/all.safetensors --remove-inputs",
        "gallery expire archive --before 2026-03-01T09:00:05Z",
        "gallery reindex archive --device cpu -m",
        "embed query.png --append -o archive/march/gate.safetensors --device cpu",
    ],
)
def test_a_kill_loses_no_row(tool, pristine, model, tmp_path, command):
    """It is killed as soon as each further change to the folder shows."""
    words = [tool.path, *command.split(), *[model] * command.endswith("-m")]
    needed = {
        row["source"]
        for row in rows_in(tool, pristine / "archive")
        if "expire" not in command or row["time"] > "2026-03-01T09:00:05"
    }
    for changes in range(1, 7):
        site = shutil.copytree(pristine, tmp_path / str(changes), ignore=shutil.ignore_patterns("frames"))
        with subprocess.Popen(words, cwd=site, stderr=subprocess.DEVNULL) as process:
            seen = []
            while len(seen) <= changes and process.poll() is None:
                names = names_in(site / "archive") + names_in(site / "archive/march")
                seen += [names] * (seen[-1:] != [names])
            process.send_signal(signal.SIGKILL)
        assert {row["source"] for row in rows_in(tool, site / "archive")} >= needed


def test_reranking_equals_the_papers_equations(tool, model, tmp_path):
    draw_market_layout(tmp_path, people=24, images_each=6, seed=2)
    queries, gallery = (sorted((tmp_path / part).iterdir()) for part in ("query", "bounding_box_test"))
    common, rows = ["-m", model, "--device", "cpu"], tool.embed(model, *queries, *gallery).astype(float)
    precisions = []
    for query, distances in zip(queries, reranked_distances(rows)[:, len(queries) :], strict=False):
        ranked = [gallery[row] for row in distances.argsort() if gallery[row].name[:7] != query.name[:7]]
        ranks = [rank for rank, path in enumerate(ranked, 1) if path.name[:4] == query.name[:4]]
        precisions.append(np.mean([found / rank for found, rank in enumerate(ranks, 1)]))
    found, plain = (tool.json("eval", tmp_path, *common, *flags) for flags in (["--rerank"], []))
    assert found["mAP"] == pytest.approx(100 * np.mean(precisions), abs=0.01) != plain["mAP"]
    assert found["threshold"] == plain["threshold"]

    tool.run("embed", *gallery, *common, "-o", tmp_path / "gallery.safetensors")
    found, plain = (
        [
            match["source"]
            for match in tool.json("search", tmp_path / "gallery.safetensors", queries[0], *common, *flags)["matches"]
        ]
        for flags in (["--rerank"], [])
    )
    expected = reranked_distances(np.r_[rows[:1], rows[len(queries) :]])[0, 1:].argsort()[:10]
    assert found == [str(gallery[row]) for row in expected] != plain


def test_a_track_is_kept_by_boxes_that_overlap_no_other_if_it_has_any(tool, tmp_path):
    film(tmp_path, [(0, 1, 0, range(1, 13)), (1, 2, 0, range(1, 11))])
    flags = ["--boxes", tmp_path / "boxes.txt", "--per-track=3", "--device=cpu"]
    rows = [json.loads(line) for line in tool.run("embed", tmp_path / "frames", *flags).stdout.splitlines()]
    assert [row["frame"] for row in rows if row["id"] == 1] == [11, 12]
    assert len([row for row in rows if row["id"] == 2]) == 3
