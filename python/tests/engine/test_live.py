"""`--live`: frames and boxes on pipes. No test here is timed, except by the timeouts that end a hung one."""

import json
import os
import select
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from scenes import encode, film, names_in, needs_ffmpeg

pytestmark = needs_ffmpeg
PATIENCE = 60


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Two people in frames 1 to 4 and one in frame 6, as a file and as raw frames."""
    folder = tmp_path_factory.mktemp("clip")
    film(folder, [(0, 1, 0, range(1, 5)), (1, 2, 2, range(1, 5)), (2, 3, 1, range(6, 7))])
    raw = ["ffmpeg", "-v", "error", "-i", encode(folder), "-pix_fmt", "yuv420p", folder / "clip.y4m"]
    subprocess.run(raw, check=True)
    return folder


@pytest.fixture(scope="module")
def expected(tool, model, clip):
    return tool.records(model, clip / "clip.y4m", "--boxes", clip / "boxes.txt")


def rows_of(clip, frame):
    return "".join(line for line in (clip / "boxes.txt").open() if line.startswith(f"{frame},"))


def without_source(records):
    return [{**record, "source": None} for record in records]


class Run:
    """A live run whose frames and boxes the test hands over one at a time."""

    def __init__(self, process, camera, clip):
        self.process, self.camera = process, camera
        header, *self.frames = (clip / "clip.y4m").read_bytes().split(b"FRAME\n")
        camera.write(header)

    def show(self, count=1):
        for _ in range(count):
            self.camera.write(b"FRAME\n" + self.frames.pop(0))
            self.camera.flush()

    def say(self, text):
        self.process.stdin.write(text.encode())

    def lines(self, count, stream="stdout"):
        stream, lines = getattr(self.process, stream), []
        for _ in range(count):
            assert select.select([stream], [], [], PATIENCE)[0], "nothing came out"
            lines.append(stream.readline().decode())
        return lines

    def records(self, count):
        return without_source(map(json.loads, self.lines(count)))

    def end(self, status):
        assert self.process.wait(PATIENCE) == status
        return self.process.stderr.read().decode()


@pytest.fixture
def live(tool, model, clip, tmp_path):
    @contextmanager
    def start(*flags, command=("embed", "camera.fifo", "--boxes", "-"), device="cpu"):
        os.mkfifo(tmp_path / "camera.fifo")
        arguments = [tool.path, *command, "--live", "-m", model, "--device", device, "--no-verify", *map(str, flags)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(arguments, cwd=tmp_path, bufsize=0, **pipes) as process:
            try:
                with (tmp_path / "camera.fifo").open("wb") as camera:
                    yield Run(process, camera, clip)
            finally:
                process.kill()

    return start


def test_a_frames_rows_come_out_before_the_next_frame_goes_in(tool, model, live, clip, device):
    expected = without_source(tool.records(model, clip / "clip.y4m", "--boxes", clip / "boxes.txt", device=device))
    with live(device=device) as run:
        run.say("frame,id,left,top,width,height\r\n")
        for frame, ending in {1: "\n", 2: "# end 2\n", 3: "\r\n"}.items():
            run.show(), run.say(rows_of(clip, frame) + ending)
            assert run.records(2) == expected[2 * frame - 2 : 2 * frame]
        run.show(), run.say(rows_of(clip, 4) + rows_of(clip, 6))
        assert run.records(2) == expected[6:8]
        run.show(2), run.process.stdin.close()
        assert run.records(1) == expected[8:]
        run.end(0)


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, boxes: [{"frame": frame, "boxes": [{"id": box[0], "box": box[1:]} for box in boxes]}],
        lambda frame, boxes: [{"frame": frame, "id": box[0], "bbox": box[1:], "class": "person"} for box in boxes],
        lambda frame, boxes: [
            {"frame_id": frame, "track_id": id, "box": {"x1": x, "y1": y, "x2": x + w, "y2": y + h}}
            for id, x, y, w, h in boxes
        ],
        lambda frame, boxes: [{"frame": frame, "id": id, "xyxy": [x, y, x + w, y + h]} for id, x, y, w, h in boxes],
    ],
)
@pytest.mark.parametrize("flags", [[], ["--live"]])
def test_json_lines_give_what_a_table_gives(tool, model, clip, expected, write, flags):
    rows = np.loadtxt(clip / "boxes.txt", delimiter=",", dtype=int)
    lines = [line for frame in range(1, 7) for line in write(frame, rows[rows[:, 0] == frame, 1:].tolist())]
    text = "\ufeff" + "".join(json.dumps(line) + "\r\n" for line in lines)
    assert tool.records(model, clip / "clip.y4m", "--boxes", "-", *flags, input=text) == expected


@pytest.mark.parametrize("ending", ["\r", "\r\n", "\r\r\n"])
def test_a_stream_may_have_any_line_ends(tool, model, clip, expected, ending):
    text = ("frame;id;x;y;w;h\n" + (clip / "boxes.txt").read_text().replace(",", ";")).replace("\n", ending)
    assert tool.records(model, clip / "clip.y4m", "--boxes", "-", "--live", input=text) == expected


@pytest.mark.parametrize("flags", [[], ["--live"]])
def test_video_may_come_on_stdin(tool, model, clip, expected, flags):
    with (clip / "clip.y4m").open() as video:
        found = tool.records(model, "-", "--boxes", clip / "boxes.txt", *flags, stdin=video)
    assert without_source(found) == without_source(expected)
    assert "only one input" in tool.run("embed", "-", "--boxes", "-", *flags, status=2).stderr


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.npy", "rows.safetensors"])
def test_sigterm_finishes_the_output(tool, live, clip, tmp_path, name):
    with live("-o", name, "--log", "json", "--log-interval", "10ms") as run:
        run.show(2), run.say(rows_of(clip, 1) + rows_of(clip, 2) + "\n")
        while json.loads(run.lines(1, "stderr")[0]).get("frames") != 2:
            pass
        assert (tmp_path / name).exists() == name.endswith("jsonl")
        [ffmpeg] = [child for task in Path(f"/proc/{run.process.pid}/task").iterdir() for child in children_of(task)]
        run.process.send_signal(signal.SIGTERM)
        *_, end, wrote = map(json.loads, run.end(0).splitlines())
        deadline = time.monotonic() + PATIENCE
        while is_running(ffmpeg):
            assert time.monotonic() < deadline, "ffmpeg is still reading the camera"
    assert (end["event"], end["frames"], end["boxes"], end["embedded"], end["failed"]) == ("end", 2, 4, 4, 0)
    assert 0 < end["mean_delay_ms"] <= end["longest_delay_ms"] and end["frames_per_second"] > 0
    assert (wrote["level"], wrote["message"]) == ("info", f"wrote {name} from 4 boxes") and wrote["time"].endswith("Z")
    assert (tmp_path / name).stat().st_size > 4 * 64 * 4


def children_of(task):
    return (task / "children").read_text().split()


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("stalled", ["frame", "box"])
def test_a_stream_that_stalls_ends_the_run_and_keeps_its_rows(live, clip, expected, stalled):
    with live("--stall-timeout", "3s") as run:
        # The second frame's boxes are never marked as ended.
        run.show(2), run.say(rows_of(clip, 1) + rows_of(clip, 2) + (rows_of(clip, 3) + "\n") * (stalled == "frame"))
        assert run.records(4) == without_source(expected[:4])
        assert f"has stalled, with no {stalled}" in run.end(1)


def test_a_camera_that_never_starts_changes_nothing(tool, model, tmp_path):
    os.mkfifo(tmp_path / "camera.fifo")
    flags = ["--boxes", "-", "--live", "--stall-timeout", "0.2", "-o", "rows.jsonl", "-m", model, "--device", "cpu"]
    result = tool.run("embed", "camera.fifo", *flags, input="1,1,1,1,9,9\n", cwd=tmp_path, status=2)
    assert "camera.fifo: it has stalled" in result.stderr and names_in(tmp_path) == ["camera.fifo"]


def test_bad_and_late_lines_fail_alone(tool, model, clip, expected):
    text = rows_of(clip, 1) + "2,1,x,9,64,128\n2,1\n" + rows_of(clip, 3) + rows_of(clip, 2) + "9,1,1,1,9,9\n"
    flags = ["--boxes", "-", "--live", "-m", model, "--device", "cpu"]
    result = tool.run("embed", clip / "clip.y4m", *flags, input=text, status=1)
    assert list(map(json.loads, result.stdout.splitlines())) == expected[:2] + expected[4:6]
    for words in ("line 3: the left is", "line 4 has 2 columns", "line 7: its frame is 2", "ends at frame 6"):
        assert words in result.stderr


@pytest.mark.parametrize("flags", [[], ["--live"]])
def test_every_nth_frame_of_each_track_is_embedded(tool, model, clip, flags):
    rows = [(1, 1), (2, 1), (2, 2), (2, -1), (2, -1), (3, 1), (3, 2), (3, -1), (4, 2), (6, 1), (6, -1)]
    text = "frame,id,x,y,w,h\n" + "".join(f"{frame},{id},9,9,64,128\n" for frame, id in rows)
    found = tool.records(model, clip / "frames", "--boxes", "-", "--every", 2, *flags, input=text)
    wanted = [(1, 1), (2, 2), (2, -1), (2, -1), (3, 1), (4, 2), (6, 1), (6, -1)]
    assert [(record["frame"], record["id"]) for record in found] == wanted


def test_identify_answers_each_frame_and_keeps_its_people_on_sigterm(tool, model, live, clip, tmp_path):
    command = ["identify", "gate=camera.fifo:-"]
    with live("--people", "people.safetensors", "--threshold", 0.9999, command=command) as run:
        run.show(), run.say(rows_of(clip, 1) + "\n")
        header, first, _ = run.lines(3)
        assert (header, first) == ("camera,frame,id,person,left,top,width,height\n", "gate,1,1,,2.0,9.0,64.0,128.0\n")
        rival = ["identify", f"yard={clip}/frames:{clip}/boxes.txt", "--people", tmp_path / "people.safetensors"]
        assert "another `identify` is using it" in tool.run(*rival, "-m", model, status=2).stderr
        run.process.send_signal(signal.SIGTERM)
        assert "2 new people" in run.end(0)
    found = tool.json("search", tmp_path / "people.safetensors", clip / "frames/0001.png", "-m", model, "--device=cpu")
    assert {match["source"] for match in found["matches"]} == {"person 1", "person 2"}
