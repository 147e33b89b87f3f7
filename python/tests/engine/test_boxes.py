"""`embed --boxes` on folders and video, and the page that `search` makes of such rows."""

import base64
import csv
import io
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from scenes import needs_ffmpeg

# Track by track, as ground truth is sorted: frame, id, left, top, width, height, counted from 1.
BOXES = [(1, 7, 11, 6, 30, 60), (4, 7, 20.6, 9.25, 30, 60.5), (1, 8, 61, 1, 25, 70), (2, -1, 71, 31, 90, 90)]
CLEAN = "".join(",".join(map(str, box)) + ",1,-1,-1,-1\n" for box in BOXES)
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n"
VIDEO = "-a: b%d.mkv"


@pytest.fixture(scope="module")
def footage(figures, tmp_path_factory):
    """A MOTChallenge sequence of four frames, and each box cut from its frame by Pillow."""
    root = tmp_path_factory.mktemp("footage")
    (root / "img1").mkdir(), (root / "cut").mkdir()
    frames = [Image.open(figure).convert("RGB").resize((100, 80)) for figure in figures[:4]]
    for number, frame in enumerate(frames, 1):
        frame.save(root / f"img1/{number:06}.png")
    for row, (number, _, left, top, width, height) in enumerate(BOXES):
        corners = left - 1, top - 1, min(left - 1 + width, 100), min(top - 1 + height, 80)
        frames[number - 1].crop(corners).save(root / f"cut/{row}.png")
    (root / "gt.txt").write_text(CLEAN)
    return root


@pytest.fixture(scope="module")
def video(footage):
    """The same frames without loss, at uneven times, under a name that ffmpeg could take for something else."""
    uneven = ["-vf", "setpts=N*N/TB", "-fps_mode", "passthrough", "-c:v", "ffv1", "-level", "3"]
    subprocess.run(["ffmpeg", "-v", "error", "-i", "img1/%06d.png", *uneven, f"./{VIDEO}"], cwd=footage, check=True)
    return footage / VIDEO


@pytest.fixture(scope="module")
def expected(tool, model, footage):
    return tool.embed(model, footage / "cut")


def test_boxes_equal_their_crops_in_the_files_order(tool, model, footage, device):
    records = tool.records(model, ".", "--boxes", "gt.txt", "--batch", 2, cwd=footage, device=device)
    assert [(record["frame"], record["id"], *record["box"]) for record in records] == BOXES
    assert [record["source"] for record in records] == [f"./img1/{box[0]:06}.png" for box in BOXES]
    found = np.array([record["embedding"] for record in records], np.float32)
    assert np.array_equal(found, tool.embed(model, footage / "cut", device=device))


@needs_ffmpeg
def test_a_video_equals_its_frames(tool, model, video, expected):
    assert np.array_equal(tool.embed(model, "--boxes", "gt.txt", "--", VIDEO, cwd=video.parent), expected)


@needs_ffmpeg
@pytest.mark.parametrize("encoding", ["-c:v msmpeg4 a.avi", "-c:v mpeg4 -bf 2 a.mp4", "-output_ts_offset 3 a.ts"])
def test_no_frame_of_a_lossy_video_is_repeated_or_dropped(tool, model, footage, tmp_path, encoding):
    ffmpeg, name, boxes = ["ffmpeg", "-v", "error"], encoding.split()[-1], ["--boxes", footage / "gt.txt"]
    subprocess.run([*ffmpeg, "-r", "10", "-i", footage / "img1/%06d.png", *encoding.split()], cwd=tmp_path, check=True)
    subprocess.run([*ffmpeg, "-i", name, "-fps_mode", "passthrough", "%d.png"], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("*.png"))) == 4
    assert np.array_equal(tool.embed(model, tmp_path / name, *boxes), tool.embed(model, tmp_path, *boxes))


@pytest.mark.parametrize("names", [["0", "1", "3"], ["f1", "f02_rgb", "f4", "map"], ["a", "b", "c", "d"]])
def test_frames_go_by_their_numbers_or_else_by_order(tool, model, footage, expected, tmp_path, names):
    for name, number in zip(names, [1, 2, 3, 4] if names[0] == "a" else [1, 2, 4, 3], strict=False):
        shutil.copy(footage / f"img1/{number:06}.png", tmp_path / f"{name}.png")
    assert np.array_equal(tool.embed(model, tmp_path, "--boxes", footage / "gt.txt"), expected)


SAVED_FORMS = {
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "quoted decimal commas": "".join(
        ",".join(f'"{n}"' for n in box).replace(".", ",") + "\n" for box in BOXES
    ).encode(),
    "title, header and gaps": ("Tür 3\n\n" + HEADER + CLEAN.replace("\n", "\n,,,,,\n")).encode("cp1252"),
    "spaces": ("# " + HEADER + CLEAN).replace(",", "   ").rstrip().encode(),
    "numpy": ("# " + HEADER + "".join(", ".join(f"{n:.18e}" for n in box) + "\n" for box in BOXES)).encode(),
    "pandas": (",H,W,Y,X,Track ID,Frame\n" + "".join(f"0,{','.join(map(str, b[::-1]))}\n" for b in BOXES)).encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_same_rows(tool, model, footage, expected, tmp_path, form):
    (tmp_path / "boxes.csv").write_bytes(SAVED_FORMS[form])
    records = tool.records(model, footage, "--boxes", tmp_path / "boxes.csv")
    assert [(record["frame"], record["id"], *record["box"]) for record in records] == BOXES
    assert np.array_equal(np.float32([record["embedding"] for record in records]), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("no boxes here", "it has no row of frame"),
        ("0,1,5,5,9,9\n", "line 1: the frame is 0, but frames are whole numbers that count from 1"),
        ("1,1,5,5,9,9\r\n\r\n1,1,5,5,wide,9\r\n", 'line 3: the width is "wide"'),
        ("1,1,5,5,9,9,1\n1,1,5,5,9,9,5,1\n", "line 2 has 8 columns, and line 1 has 7"),
        ('1,1,5,5,9,9,"a\n1,1,5,5,9,9,b\n', "line 1 has a quotation mark that is not closed"),
        ("frame,id,x1,y1,dx,dy\n1,1,5,5,9,9\n", "line 1: the header names no box"),
        ("image,track,x1,y1,x2,y2\n1,1,5,5,9,9\n", "line 1: the header has no column called any of frame"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_by_line(tool, model, footage, tmp_path, text, message):
    (tmp_path / "boxes.txt").write_bytes(text.encode())
    assert f"boxes.txt: {message}" in tool.run("embed", footage, "--boxes", tmp_path / "boxes.txt", status=2).stderr


@pytest.mark.parametrize("kind", ["footage", pytest.param("video", marks=needs_ffmpeg)])
def test_bad_boxes_fail_alone_and_npy_names_the_rest(tool, model, expected, tmp_path, request, kind):
    rows = ["9,1,5,5,9,9", "1,1,nan,5,9,9", "4,7,20.6,9.25,30,60.5", "1,1,5,5,0,9", "1,1,5,5,-3,9", "1,1,101,5,9,9"]
    (tmp_path / "boxes.txt").write_text("\n".join(rows))
    arguments = [request.getfixturevalue(kind), "--boxes", tmp_path / "boxes.txt"]
    causes = ["no frame 9", "not a finite number", "", "is empty", "negative width", "outside the frame"]
    for record, cause in zip(tool.records(model, *arguments, status=1), causes, strict=True):
        assert cause in record["error"] if cause else "error" not in record

    for _ in range(2):
        result = tool.run("embed", "-m", model, "--device", "cpu", *arguments, "-o", tmp_path / "out.npy", status=1)
    assert "boxes.txt: line 4" in result.stderr and "from 6 boxes, of which 5 failed" in result.stderr
    [names] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [float(names[column]) for column in ["frame", "id", "left", "top", "width", "height"]] == list(BOXES[1])
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected[1:2])


def test_a_missing_ffmpeg_is_named(tool, model, footage, tmp_path):
    (tmp_path / "a.mp4").touch()
    command = ["embed", "-m", model, "a.mp4", "--boxes", footage / "gt.txt"]
    result = tool.run(*command, status=2, cwd=tmp_path, env=os.environ | {"PATH": str(tmp_path)})
    assert "a.mp4: reading video needs the ffmpeg program" in result.stderr


@needs_ffmpeg
def test_a_damaged_video_is_reported(tool, model, video, tmp_path):
    command = ["embed", "-m", model, "--device", "cpu", tmp_path / "a.mkv", "--boxes", video.parent / "gt.txt"]
    (tmp_path / "a.mkv").write_text("no")
    assert "a.mkv: it is not a video that ffmpeg reads" in tool.run(*command, status=2).stderr
    data = bytearray(video.read_bytes())
    data[len(data) // 2] ^= 255
    (tmp_path / "a.mkv").write_bytes(data)
    assert "a.mkv: it is damaged" in tool.run(*command, status=1).stderr


def test_a_forgotten_persons_box_is_suppressed(tool, model, footage, tmp_path):
    policy = tmp_path / "policy.safetensors"
    tool.run("forget", "add", policy, "x", footage / "cut/1.png", "--threshold", 0.9999, "-m", model, "--device", "cpu")
    records = tool.records(model, footage, "--boxes", footage / "gt.txt", "--forget", policy)
    # The first two are one track.
    assert [list(record)[-1] for record in records] == ["suppressed", "suppressed", "embedding", "embedding"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pictures = set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/jpeg;base64,"))
            self.pictures.append((dict(attributes)["alt"], np.float32(Image.open(io.BytesIO(data)))))


@pytest.mark.parametrize("kind", ["footage", pytest.param("video", marks=needs_ffmpeg)])
def test_the_page_shows_each_query_beside_the_boxes_that_match_it(tool, model, footage, tmp_path, request, kind):
    gallery, page, query = tmp_path / "gallery.safetensors", tmp_path / "page.html", tmp_path / '<script>".png'
    common = ["-m", model, "--device", "cpu"]
    tool.run("embed", request.getfixturevalue(kind), "--boxes", footage / "gt.txt", "-o", gallery, *common)
    shutil.copy(footage / "cut/1.png", query)
    search = ["search", gallery, query, "missing.png", "--top", 2, "--json", *common, "--html"]
    matches = json.loads(tool.run(*search, page, status=1).stdout.splitlines()[0])["matches"]
    assert matches[0]["source"].endswith("#frame=4&id=7&box=20.6,9.25,30,60.5") and matches[0]["similarity"] > 0.9999

    shown = Page(page)
    names, (wanted, first, second) = zip(*shown.pictures, strict=True)
    assert names == (str(query), matches[0]["source"], matches[1]["source"])
    assert np.array_equal(wanted, first) and not np.array_equal(wanted, second)
    assert not shown.tags & {"script", "link"} and "Failed: No such file" in page.read_text()
    assert "not replaced" in tool.run(*search, gallery, status=2).stderr


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_search_on_a_gpu_ranks_as_on_the_cpu(tool, model, figures, tmp_path, device):
    tool.run("embed", *figures, "-o", tmp_path / "gallery.safetensors", "-m", model, "--device", "cpu")
    search = ["search", tmp_path / "gallery.safetensors", figures[2], "--json", "-m", model, "--device"]
    results = [tool.run(*search, where) for where in (device, "cpu")]
    on_gpu, on_cpu = ([match["source"] for match in json.loads(result.stdout)["matches"]] for result in results)
    assert on_gpu == on_cpu and "ranking on the CPU" not in results[0].stderr


def test_search_ranks_many_queries_exactly_and_keeps_the_forgotten_off_its_page(tool, model, figures, tmp_path):
    gallery, policy, common = tmp_path / "gallery.safetensors", tmp_path / "policy", ["-m", model, "--device", "cpu"]
    tool.run("embed", *figures, "-o", gallery, *common)
    rows = tool.embed(model, *figures)
    lines = tool.run("search", gallery, *figures * 20, "--top", 3, "--json", *common).stdout.splitlines()
    ranked = [[str(figures[index]) for index in np.argsort(-rows @ row)[:3]] for row in rows]
    assert [[match["source"] for match in json.loads(line)["matches"]] for line in lines] == ranked * 20

    tool.run("forget", "add", policy, "x", figures[0], "--threshold", 0.9999, *common)
    tool.run("search", gallery, *figures[:2], "--forget", policy, "--html", tmp_path / "page.html", *common)
    assert {name for name, _ in Page(tmp_path / "page.html").pictures} == set(map(str, figures[1:]))
