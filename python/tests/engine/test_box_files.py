"""Box files as trackers write them, and the flags that say how to read them."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

WIDTH, HEIGHT = 160, 128
# Frame, id, left, top, width and height, counted from 1, and then a score.
BOXES = [
    (frame, id, 21 + 40 * id + 2 * frame, 11, 20, 50 + 10 * id, 0.25 * id) for frame in (1, 2, 3) for id in range(3)
]


def table(header, row, delimiter=","):
    return header + "\n" + "".join(delimiter.join(map(str, row(*box))) + "\n" for box in BOXES)


def sizes(frame, id, left, top, width, height, score):
    return frame, id, left, top, width, height, score


def corners(frame, id, left, top, width, height, score):
    return frame, id, left, top, left + width, top + height, score


def centres(frame, id, left, top, width, height, score):
    return frame, id, left + width / 2, top + height / 2, width, height, score


def halved(frame, id, left, top, width, height, score):
    return frame, id, (left + 1) / 2, (top + 1) / 2, width / 2, height / 2, score


def fractions(frame, id, left, top, width, height, score):
    return frame, id, (left - 1) / WIDTH, (top - 1) / HEIGHT, width / WIDTH, height / HEIGHT, score


def from_zero(frame, *rest):
    return frame - 1, *rest


@pytest.fixture(scope="module")
def scene(figures, tmp_path_factory):
    """Three frames, and each box cut from its frame by Pillow."""
    root = tmp_path_factory.mktemp("scene")
    (root / "frames").mkdir(), (root / "cut").mkdir()
    for row, (number, _, left, top, width, height, _) in enumerate(BOXES):
        frame = Image.open(figures[number]).convert("RGB").resize((WIDTH, HEIGHT))
        frame.save(root / f"frames/{number:06}.png")
        frame.crop((left - 1, top - 1, left - 1 + width, top - 1 + height)).save(root / f"cut/{row}.png")
    return root


@pytest.fixture(scope="module")
def expected(tool, model, scene):
    return tool.records(model, scene / "cut")


def embeddings(records):
    return [record["embedding"] for record in records]


@pytest.fixture
def embed(tool, model, scene, tmp_path, monkeypatch):
    """Runs `embed` on a box file's text, in a folder that has a copy of the frames."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scene / "frames", "frames")

    def run(text, flags="", status=0, **options):
        (tmp_path / "boxes.txt").write_text(text)
        arguments = ["frames", "--boxes", "boxes.txt", *flags.split()]
        result = tool.run("embed", "-m", model, "--device", "cpu", *arguments, status=status, **options)
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run


LAYOUTS = {
    "corners": (table("", corners, " "), "--box-format xyxy"),
    "centres": (table("", centres), "--box-format cxcywh"),
    "x1 and x2": (table("frame,id,x1,y1,x2,y2,conf", corners), ""),
    "x0 and x1": (table("Frame No.,Track,x0,y0,x1,y1,Score", corners), ""),
    "x_min": (table("frame_index,tracker_id,x_min,y_min,x_max,y_max,confidence", corners), "--box-format xyxy"),
    "cx": (table("frame,id,cx,cy,w (px),h (px),score", centres), ""),
    "x as the centre": (table("frame,id,x,y,w,h,score", centres), "--box-format cxcywh"),
    "bbox_x": (table("frame_idx,track_id,bbox_x,bbox_y,bbox_w,bbox_h,conf", sizes), ""),
    "x twice": (table("frame,id,x,y,w,h,conf,x,y,z", lambda *box: (*box, -1, -1, -1)), ""),
    "a banner": (table("#### Camera 1 ####", sizes, " "), ""),
    "a world's x too": (table("x,y,frame,id,cx,cy,w,h,conf", lambda *box: (3, 4, *centres(*box))), ""),
    "the frame's size too": (
        table("width,height,frame,id,xmin,ymin,xmax,ymax,conf", lambda *box: (WIDTH, HEIGHT, *corners(*box))),
        "",
    ),
    "comments": (table("#frames 1/3\n# 9,9,5,5,9,9,1\n#9,9,5,5,9,9,1\n########", sizes), ""),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_records(embed, expected, layout):
    records, messages = embed(*LAYOUTS[layout])
    assert [(record["frame"], record["id"], *record["box"], record["score"]) for record in records] == BOXES
    assert embeddings(records) == embeddings(expected) and "boxes.txt" not in messages


UNITS = {
    "half size": (halved, "--boxes-size 80x64"),
    "the same size": (sizes, "--boxes-size 160x128"),
    "fractions": (fractions, "--boxes-size 1x1"),
    "frame 0": (from_zero, "--first-frame 0"),
}


@pytest.mark.parametrize("units", UNITS)
def test_other_units_meet_the_same_pixels_and_records_keep_them(embed, expected, units):
    row, flags = UNITS[units]
    records, _ = embed(table("", row), flags)
    assert [(record["frame"], record["id"], *record["box"]) for record in records] == [row(*box)[:6] for box in BOXES]
    assert embeddings(records) == embeddings(expected)


def test_a_gallery_of_other_units_is_drawn_from_the_right_pixels(tool, model, embed, scene, tmp_path):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    subprocess.run(["ffmpeg", "-v", "error", "-i", "frames/%06d.png", "-c:v", "ffv1", "a.mkv"], check=True)
    (tmp_path / "boxes.txt").write_text(table("", lambda *box: from_zero(*fractions(*box))))
    common = ["-m", model, "--device", "cpu"]
    flags = ["--first-frame", 0, "--boxes-size", "1x1", "-o", "gallery.safetensors"]
    tool.run("embed", "a.mkv", "--boxes", "boxes.txt", *flags, *common)
    found = tool.json("search", "gallery.safetensors", scene / "cut/4.png", "--top", 1, "--html", "a.html", *common)
    assert re.fullmatch(r"a\.mkv#frame=1&id=1&box=.*&size=1x1&first=0", found["matches"][0]["source"])
    query, match = re.findall(r'"data:image/jpeg[^"]*"', (tmp_path / "a.html").read_text())
    assert query == match


def test_a_missing_id_or_score_is_none(embed, expected):
    records, messages = embed(table("frame,x,y,w,h", lambda frame, _, *rest: (frame, *rest[:4])))
    assert embeddings(records) == embeddings(expected) and "its header names no id" in messages
    records += embed("1,,50,5,9,9,-1\n1,-1,50,5,9,9,person\n")[0]
    assert {(record["id"], "score" in record) for record in records} == {(-1, False)}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (table("", corners), "", "its boxes look like corners, .* give --box-format xyxy"),
        (table("", corners) * 3 + "3,5,160,11,160,60,1\n", "", "its boxes look like corners"),
        (table("", fractions), "", "its boxes are fractions of the frame, so give --boxes-size 1x1"),
        (table("", from_zero), "", "line 2: the frame is 0, .* give --first-frame 0"),
        (table("frame,id,x1,y1,x2,y2,conf", corners), "--box-format ltwh", "line 1: the header's boxes are xyxy"),
        (table("frame,id,x,y,w,h,h", sizes), "", "line 1: two columns are called h"),
        (table("", sizes) + "#N/A,1,50,5,9,9,1\n", "", 'line 11: the frame is "#N/A"'),
        ("#VALUE!,#REF!,50,5,9,9,1" + table("", sizes), "", 'line 1: the frame is "#VALUE!"'),
        (table("", sizes, ";") + "####;1;50;5;9;9;1\n", "", 'line 11: the frame is "####"'),
        ("frame,id,x,y,w,h\nf1,7,50px,5px,9px,9px\n", "", "line 2 is not a row of numbers"),
        ("frame,id,x,y,w,h\nf1,a,50px,5px,9px,9px\n", "", "line 2 is not a row of numbers"),
        ("0 0.5 0.5 0.1 0.2\n", "", "line 1: it has 5 columns"),
        ("1,1,50,5,9,9,0.9\n1,1,50,5,9,9,-1\n", "--min-score 0.5", "line 2 has no score"),
        (table("", fractions), "--boxes-size 1x1 --min-height 50", "--min-height is in the file's own units"),
    ],
    ids=lambda value: value[-24:],
)
def test_what_would_be_misread_is_refused_with_the_remedy(embed, text, flags, message):
    assert re.search(f"error: boxes.txt: {message}", embed(text, flags, status=2)[1])


def test_rows_that_may_be_corners_get_a_warning_and_the_flag_settles_it(embed):
    few = "".join(table("", corners).splitlines(keepends=True)[:4])
    close_up = "".join(f"1,1,{left},5,60,120\n" for left in range(1, 50, 5))
    for text in [few, close_up]:
        assert "if they are corners, give --box-format xyxy" in embed(text)[1]
    records, messages = embed(table("", corners), "--box-format ltwh")
    assert records[0]["box"] == [23, 11, 43, 61] and "corners" not in messages


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# nobody\n", "Door 3\nframe;id;x1;y1;x2;y2\n"])
def test_a_clip_with_nobody_in_it_gives_no_rows(embed, expected, text):
    for output in ["a.jsonl", "a.npy", "a.safetensors"]:
        assert "boxes.txt: it has no boxes" in embed(text, f"-o {output}")[1]
    assert Path("a.jsonl").read_text() == "" and np.load("a.npy").shape == (0, len(expected[0]["embedding"]))


@pytest.mark.parametrize(
    ("flags", "ids"), [("--min-score 0.25", [1, 2]), ("--min-height 70 --min-score -1", [2]), ("--min-score 1", [])]
)
def test_low_and_small_boxes_are_left_out(embed, expected, flags, ids):
    records, messages = embed(table("", corners), f"--box-format xyxy {flags}")
    assert embeddings(records) == [row for row, box in zip(embeddings(expected), BOXES, strict=True) if box[1] in ids]
    assert f"leaving out {9 - 3 * len(ids)} of 9 boxes" in messages


def test_the_flags_need_boxes(tool, scene):
    assert "--boxes <FILE>" in tool.run("embed", scene / "cut", "--min-score", 0.5, status=2).stderr


def pixels(folder):
    return [np.array(Image.open(path)).tolist() for path in sorted(Path(folder).glob("[!.]*"))]


def test_saved_crops_are_what_was_embedded_and_leave_out_the_forgotten(tool, model, embed, scene):
    embed(table("", halved) + "1,7,500,5,9,9,1\n", "--boxes-size 80x64 --save-crops new/crops", status=1)
    assert pixels("new/crops") == pixels(scene / "cut") and Path("new/crops/frame000002_id1_line6.png").exists()
    tool.run("forget", "add", "policy", "x", scene / "cut/0.png", "--threshold", 0.99999, "--one-mean", "-m", model)
    embed(table("", sizes), "--forget policy --save-crops others")
    assert pixels("others") == pixels(scene / "cut")[1:]


def test_saving_crops_replaces_no_picture(embed, figures):
    Path("mine").mkdir()
    own = Path(shutil.copy(figures[0], "mine/frame000002_id1_line6.png"))
    assert "needs a new or empty folder" in embed(table("", sizes), "--save-crops mine", status=2)[1]
    assert "it is not replaced" in embed(table("", sizes), "--save-crops mine -o a.npy --resume", status=2)[1]
    assert own.read_bytes() == figures[0].read_bytes() and list(Path("mine").iterdir()) == [own]


def test_crops_are_not_saved_among_the_frames(embed):
    assert "frames/crops: it is among the frames" in embed(table("", sizes), "--save-crops frames/crops", status=2)[1]
    assert not Path("frames/crops").exists()


def test_a_run_that_fails_after_saving_crops_takes_them_back(embed):
    # The second frame's row must wait in TMPDIR, by which time both crops are saved.
    text, environment = "2,1,50,5,9,9\n1,1,50,5,9,9\n", os.environ | {"TMPDIR": "/no/such"}
    assert "TMPDIR" in embed(text, "--save-crops new/crops", status=2, env=environment)[1]
    assert not Path("new").exists()


def test_the_output_may_lie_beside_the_crops_and_a_killed_runs_file_goes(embed, scene):
    Path("out").mkdir()
    Path("out/.reid-abc.partial").write_bytes(b"half a crop")
    embed(table("", sizes), "--save-crops out -o out/.rows.jsonl")
    assert pixels("out") == pixels(scene / "cut") and list(Path("out").glob(".*")) == [Path("out/.rows.jsonl")]
    assert {path.stat().st_mode & 0o777 for path in Path("out").glob("*.png")} == {0o600}


def kill_in_the_fourth_row():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize(
    "flags", ["--box-format cxcywh", "--first-frame 0", "--boxes-size 200x150", "--min-score 0.5", "--min-height 60"]
)
def test_a_resumed_run_takes_no_row_from_other_flags(embed, flags):
    shutil.copy("frames/000001.png", "frames/000004.png")
    text = table("", sizes)
    embed(text, "-o a.jsonl --resume --batch 1", status=-signal.SIGXFSZ, preexec_fn=kill_in_the_fourth_row)
    assert "resuming" in embed(text, f"-o a.jsonl --resume {flags}")[1]
    resumed = [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]
    assert resumed == embed(text, flags)[0] != embed(text)[0]


def test_a_resumed_run_saves_every_crop(embed, scene):
    text = table("", sizes)
    embed(text, "-o a.jsonl --resume --batch 1", status=-signal.SIGXFSZ, preexec_fn=kill_in_the_fourth_row)
    embed(text, "-o a.jsonl --resume --save-crops crops")
    assert pixels("crops") == pixels(scene / "cut")
    Path("crops/frame000001_id0_line2.png").unlink()
    embed(text, "-o a.jsonl --resume --save-crops crops")
    assert pixels("crops") == pixels(scene / "cut")


@pytest.mark.parametrize("stray", ["000001 - Copy.png", "000003 (2).png", "000002.jpg", "old/000001.png", "mask0.png"])
def test_a_stray_picture_is_named_and_shifts_no_frame(embed, stray):
    Path("frames/old").mkdir()
    shutil.copy("frames/000001.png", f"frames/{stray}")
    assert f"frames/{stray}: not named like frames/000001.png" in embed(table("", sizes), status=2)[1]


def test_frames_named_by_their_times_go_by_order_unless_there_is_a_stray(embed, expected):
    for number, time in enumerate(["09-59-30", "10-00-00", "10-00-30"], 1):
        Path(f"frames/{number:06}.png").rename(f"frames/{time}.png")
    assert embeddings(embed(table("", sizes))[0]) == embeddings(expected)
    shutil.copy("frames/10-00-00.png", "frames/0 map.png")
    assert "frames/0 map.png: not named like" in embed(table("", sizes), status=2)[1]
