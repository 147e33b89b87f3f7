"""Times `embed --live` from outside, with frames and boxes on pipes, beside the network alone on as many crops."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from reid_train.engine import find_engine

ENGINE = find_engine(None) or "reid-engine"
WARM_UP_FRAMES = 20


def raw_frames(video: Path, count: int, size: str | None) -> Iterator[bytes]:
    """YUV4MPEG's header with the first frame, and then each later frame."""
    scale = ["-s", size] if size else []
    decode = ["ffmpeg", "-v", "error", "-i", str(video), "-frames:v", str(count), *scale, "-pix_fmt", "yuv420p"]
    stream = subprocess.run([*decode, "-f", "yuv4mpegpipe", "-"], check=True, stdout=subprocess.PIPE).stdout
    header, _, frames = stream.partition(b"\n")
    each = len(frames) // count
    for index in range(count):
        yield (b"" if index else header + b"\n") + frames[index * each : (index + 1) * each]


def network_ms(flags: list[str], batch: int) -> float:
    command = [ENGINE, "bench", *flags, "--batch", str(batch), "--seconds", "1", "--json"]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return 1000 * batch / float(report["batches"][0]["network"]["images_per_second"])


def resident_mb(process: int) -> float:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to `embed` and `bench`.")
    parser.add_argument("video", type=Path)
    parser.add_argument("boxes", type=Path, help="a MOTChallenge file with boxes in every frame")
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--loops", type=int, default=1, help="play the frames this many times")
    parser.add_argument("--fps", type=float, default=10)
    parser.add_argument("--scale", metavar="WxH", help="scale the frames; give --boxes-size too")
    parser.add_argument("--boxes-size", metavar="WxH")
    arguments, flags = parser.parse_known_args()
    rows = defaultdict(list)
    for line in arguments.boxes.read_text().splitlines():
        frame, _, rest = line.partition(",")
        rows[int(frame)].append(rest)
    frames = list(raw_frames(arguments.video, arguments.frames, arguments.scale))
    first, frames[0] = frames[0], frames[0].partition(b"\n")[2]

    delays, memory = [], []
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := Path(folder) / "camera.fifo")
        size = ["--boxes-size", arguments.boxes_size] if arguments.boxes_size else []
        command = [ENGINE, "embed", str(pipe), "--boxes", "-", "--live", *size, *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run, pipe.open("wb") as camera:
            assert run.stdin and run.stdout
            for index in range(arguments.frames * arguments.loops):
                boxes, start = rows[index % arguments.frames + 1], time.perf_counter()
                # The worst case: the boxes are there already, so the frame's whole way through ffmpeg counts.
                run.stdin.write("".join(f"{index + 1},{box}\n" for box in boxes).encode() + b"\n")
                run.stdin.flush()
                camera.write(frames[index % arguments.frames] if index else first)
                camera.flush()
                for _ in boxes:
                    run.stdout.readline()
                delays.append((1000 * (time.perf_counter() - start), len(boxes)))
                memory.append(resident_mb(run.pid))
                time.sleep(max(0, start + 1 / arguments.fps - time.perf_counter()))

    network = {batch: network_ms(flags, batch) for batch in {batch for _, batch in delays}}
    beyond = sorted(delay - network[batch] for delay, batch in delays[WARM_UP_FRAMES:])
    usual, high, early = statistics.median(beyond), beyond[len(beyond) * 19 // 20], memory[len(memory) // 10]
    print(f"median delay {statistics.median(delay for delay, _ in delays):.1f} ms")
    print(f"beyond the network: median {usual:.1f} ms, 95% within {high:.1f}")
    print(f"resident memory {early:.1f} MB a tenth of the way, and {memory[-1]:.1f} MB at the end")


if __name__ == "__main__":
    main()
