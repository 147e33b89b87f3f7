"""Times the engine and ONNX Runtime by turns on one ONNX file, on the CPU. The file takes ImageNet's pixels."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

from reid_train.bench import report
from reid_train.bench.turns import ENGINE, Race, Runner, engine_turns, take_turns
from reid_train.engine import CPU_PARITY_BOUND
from reid_train.figures import draw_people
from reid_train.images import normalise, resized_pixels, unit_range
from reid_train.variant import InputFormat


def race(arguments: argparse.Namespace, batch: int, picture: Path) -> Race:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(arguments.file, options, providers=["CPUExecutionProvider"])
    [source] = session.get_inputs()
    form = InputFormat(height=source.shape[2], width=source.shape[3])
    pixels = resized_pixels(draw_people(1, 1, seed=0)[0][0], form)
    Image.fromarray(pixels.numpy()).save(picture)
    feed = {source.name: np.ascontiguousarray(normalise(unit_range(torch.stack([pixels] * batch)), form))}

    def their_turn(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            session.run(None, feed)
        return time.perf_counter() - start

    flags = ["-m", arguments.file, "--device", "cpu", "--batch", batch, "--threads", arguments.threads]
    with engine_turns([arguments.engine, "bench", picture, *flags]) as (device, embeddings, our_turn):
        theirs = torch.nn.functional.normalize(torch.from_numpy(session.run(None, feed)[0]).flatten(1))
        distance = float((embeddings - theirs).norm(dim=1).max())
        if not distance <= CPU_PARITY_BOUND:
            raise SystemExit(f"the two are {distance:.1e} apart, so they are not running the same network")
        runners = [Runner(ENGINE, distance), Runner("ONNX Runtime", 0.0)]
        take_turns(list(zip(runners, [our_turn, their_turn], strict=True)), arguments.rounds)
    return Race(batch, device, runners)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("file", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        races = [race(arguments, batch, Path(scratch) / "person.png") for batch in (1, 8)]
    print(report.table(f"{arguments.file.name} against ONNX Runtime {onnxruntime.__version__}", races, {}))


if __name__ == "__main__":
    main()
