"""Times the engine by turns with ONNX Runtime, and with OpenVINO if it is installed, on one ONNX file on the CPU."""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

from reid_train.bench import report
from reid_train.bench.peers import PEERS, open_vino_request, read_for_open_vino
from reid_train.bench.turns import ENGINE, Race, Runner, Turn, engine_turns, take_turns
from reid_train.engine import CPU_PARITY_BOUND
from reid_train.figures import draw_people

Network = Callable[[np.ndarray], np.ndarray]
# From RGB levels, with channels last.
PRESETS: dict[str, Network] = {
    "torchreid": lambda pixels: (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    "fast-reid": lambda pixels: pixels,
    "transreid": lambda pixels: pixels / 127.5 - 1,
    "openvino-retail": lambda pixels: pixels[..., ::-1],
}


def open_vino(file: Path, threads: int, shape: tuple[int, ...], *, in_fp32: bool) -> Network:
    model = read_for_open_vino(file)
    model.reshape(list(shape))
    request = open_vino_request(model, threads, in_fp32=in_fp32)
    return lambda images: request.infer([images], share_inputs=True)[0]


def turn_of(network: Network, parts: list[np.ndarray]) -> tuple[torch.Tensor, Turn]:
    def turn(calls: int) -> float:
        start = time.perf_counter()
        for part in calls * parts:
            network(part)
        return time.perf_counter() - start

    rows = torch.from_numpy(np.concatenate([network(part) for part in parts]))
    return torch.nn.functional.normalize(rows.flatten(1)), turn


def race(arguments: argparse.Namespace, batch: int, picture: Path) -> Race:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(arguments.file, options, providers=["CPUExecutionProvider"])
    [source] = session.get_inputs()
    has_channels_last = source.shape[3] == 3
    height, width = source.shape[1:3] if has_channels_last else source.shape[2:]
    draw_people(1, 1, seed=0)[0][0].resize((width, height)).save(picture)
    images = np.float32(PRESETS[arguments.preset](np.stack([np.asarray(Image.open(picture))] * batch)))
    images = np.ascontiguousarray(images if has_channels_last else images.transpose(0, 3, 1, 2))
    # The peers must take a batch one image at a time if the file says so.
    parts = np.split(images, batch if source.shape[0] == 1 else 1)

    with ExitStack() as engines:

        def start(*model: object) -> tuple[str, torch.Tensor, Turn]:
            flags = ["--device", "cpu", "--batch", batch, "--threads", arguments.threads]
            return engines.enter_context(engine_turns([arguments.engine, "bench", picture, *flags, "-m", *model]))

        device, *ours = start(arguments.file, "--preset", arguments.preset)
        entries = {ENGINE: ours, "ONNX Runtime": turn_of(lambda part: session.run(None, {source.name: part})[0], parts)}
        as_is = PEERS["openvino-default"]
        if not as_is.missing_module():
            for title in (PEERS["openvino"].title, as_is.title):
                network = open_vino(arguments.file, arguments.threads, parts[0].shape, in_fp32=title != as_is.title)
                entries[title] = turn_of(network, parts)
        if arguments.twin:
            entries[arguments.twin.name] = start(arguments.twin)[1:]
        timed = []
        for name, (rows, turn) in entries.items():
            distance = float((rows - entries["ONNX Runtime"][0]).norm(dim=1).max())
            if name != as_is.title and not distance <= CPU_PARITY_BOUND:
                raise SystemExit(f"{name} is {distance:.1e} from ONNX Runtime, so they are not running one network")
            timed.append((Runner(name, distance), turn))
        take_turns(timed, arguments.rounds)
    return Race(batch, device, [runner for runner, _ in timed])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("file", type=Path)
    parser.add_argument("--preset", choices=PRESETS, default="torchreid")
    parser.add_argument("--twin", type=Path, help="a model file of the same weights, for the engine to run as well")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        races = [race(arguments, batch, Path(scratch) / "person.png") for batch in arguments.batches]
    title = f"{arguments.file.name} on {races[0].device}, against ONNX Runtime {onnxruntime.__version__}"
    print(report.table(title, races, {}))


if __name__ == "__main__":
    main()
