"""Times the engine and ONNX Runtime by turns, on the CPU and the same random weights. Run it with `make bench-onnx`."""

import argparse
import statistics
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import torch

from reid_train import cli
from reid_train.reference import ExportedNetwork, load_exported
from reid_train.vit import VIT_INPUT, Vit, VitShape
from reid_train.vit_file import export_vit, load_vit

Network = ExportedNetwork | Vit

# Lets the other side's threads stop spinning before a turn is timed.
PAUSE_SECONDS = 0.1


def cfd_r50(path: Path) -> Network:
    cli.main(["export", "--random", "--arch", "cfd-r50", "-o", str(path)])
    return load_exported(path)


def vit_b(path: Path) -> Network:
    export_vit(Vit(VitShape(), VIT_INPUT), path)
    return load_vit(path).requires_grad_(False)


NETWORKS = {"cfd-r50": cfd_r50, "vit-b": vit_b}


def open_session(network: Network, batch: int, threads: int) -> tuple[onnxruntime.InferenceSession, torch.Tensor]:
    """A fixed batch size and every graph optimisation, which is ONNX Runtime at its best."""
    images = torch.randn(batch, 3, network.form.height, network.form.width)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / "model.onnx"
        torch.onnx.export(network, (images,), path, input_names=["images"], dynamo=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    distance = (torch.from_numpy(session.run(None, {"images": images.numpy()})[0]) - network(images)).norm(dim=1).max()
    if distance > 1e-3:
        raise SystemExit(f"ONNX Runtime is {distance:.1e} from PyTorch, so it is not running the same network")
    return session, images


def compare(engine: subprocess.Popen[str], network: Network, batch: int, threads: int, rounds: int) -> str:
    assert engine.stdin and engine.stdout
    session, images = open_session(network, batch, threads)
    ours, theirs = [], []
    for _ in range(1 + rounds):
        time.sleep(PAUSE_SECONDS)
        print(batch, file=engine.stdin, flush=True)
        ours.append(float(engine.stdout.readline()))
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        session.run(None, {"images": images.numpy()})
        theirs.append(time.perf_counter() - start)
    low, middle, high = statistics.quantiles(peer / own for own, peer in zip(ours[1:], theirs[1:], strict=True))
    own, peer = (1000 * statistics.median(seconds[1:]) / batch for seconds in (ours, theirs))
    return f"batch {batch}: {own:.1f} ms an image against {peer:.1f}; {middle:.2f}x (quartiles {low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timer", help="the built time_batches example")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(f"reid-engine against ONNX Runtime {onnxruntime.__version__}, {arguments.threads} threads each")
    for name in arguments.networks:
        with tempfile.TemporaryDirectory() as folder:
            network = NETWORKS[name](model := Path(folder) / "model.safetensors")
            command = [arguments.timer, model, "cpu", str(arguments.threads)]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:
                for batch in (1, 8):
                    print(name, compare(engine, network, batch, arguments.threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
