"""Checks that another build of the engine embeds a frame's boxes as ours does, from outside the checkout.

A caller is a program that uses one of that build's libraries. Its arguments are DEVICE WIDTH HEIGHT, and X1 Y1 X2 Y2
for each box. It reads BGR pixels from stdin, and prints a line of numbers for each box.
"""

import argparse
import json
import math
import shlex
import struct
import subprocess
import sys
import tempfile
from itertools import chain, combinations
from pathlib import Path

CPU_BOUND, CUDA_BOUND = 2e-4, 1e-2
WIDTH, HEIGHT = 320, 240
# One box is enlarged to the model's size, and the other reduced.
BOXES = [(20, 30, 70, 140), (190, 10, 280, 230)]
PIXELS = bytes(level % 256 for y in range(HEIGHT) for x in range(WIDTH) for level in (x, y, x * y // 40))

Command = list[str]
Rows = list[list[float]]


def write_inputs(folder: Path) -> None:
    """A BMP with a negative height lists its BGR rows from the top. MOTChallenge counts pixels from 1."""
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(PIXELS), 54, 40, WIDTH, -HEIGHT, 1, 24)
    (folder / "frames").mkdir()
    (folder / "frames/000001.bmp").write_bytes(header + PIXELS)
    lines = [f"1,-1,{x1 + 1},{y1 + 1},{x2 - x1},{y2 - y1}\n" for x1, y1, x2, y2 in BOXES]
    (folder / "boxes.txt").write_text("".join(lines))


def from_binary(command: Command, device: str, folder: Path) -> Rows:
    arguments = ["embed", "frames", "--boxes", "boxes.txt", "--device", device]
    output = subprocess.check_output([*command, *arguments], cwd=folder)
    return [json.loads(line)["embedding"] for line in output.splitlines()]


def from_caller(command: Command, device: str, folder: Path) -> Rows:
    numbers = map(str, chain((WIDTH, HEIGHT), *BOXES))
    output = subprocess.check_output([*command, device, *numbers], input=PIXELS, cwd=folder)
    return [[float(word) for word in line.split()] for line in output.splitlines()]


def main(ours: Command, theirs: Command, callers: list[Command], needs_kernels: bool) -> None:
    system = json.loads(subprocess.check_output([*theirs, "doctor", "--device", "cpu", "--json"]))["system"]
    kernels = system["cuda_architectures"]
    print(f"it has {system['cpu_instructions']}, and kernels for {', '.join(kernels) or 'no GPU'}")
    if needs_kernels and not kernels:
        sys.exit("it should have kernels")
    bounds = {"cpu": CPU_BOUND} | ({"cuda": CUDA_BOUND} if kernels and system["gpus"] else {})

    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch))
        expected = from_binary(ours, "cpu", folder)
        if min(math.dist(*rows) for rows in combinations(expected, 2)) < 10 * CUDA_BOUND:
            sys.exit("the boxes are too alike to show anything")
        for embed, command in [(from_binary, theirs), *((from_caller, caller) for caller in callers)]:
            for device, bound in bounds.items():
                distances = [math.dist(*rows) for rows in zip(embed(command, device, folder), expected, strict=True)]
                print(f"{Path(command[-1]).name} on {device} is {max(distances):.1e} from ours, of at most {bound:.0e}")
                if not all(distance <= bound for distance in distances):
                    sys.exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", help="the full path of our binary")
    parser.add_argument("theirs", type=shlex.split, help="the command that starts the other binary")
    parser.add_argument("--caller", type=shlex.split, action="append", default=[], help="a caller's command")
    parser.add_argument("--needs-kernels", action="store_true", help="fail if the other build is for the CPU only")
    options = parser.parse_args()
    main([options.ours], options.theirs, options.caller, options.needs_kernels)
