"""Cold start and peak host memory at batch 1, each in a fresh process.

`python -m reid_train.bench.footprint MODEL DEVICE THREADS` is PyTorch's.
"""

import json
import resource
import subprocess
import sys
import time
from dataclasses import dataclass

import torch

from ..engine import run_engine
from ..errors import InputError
from ..reference import load_any
from .subject import Subject


@dataclass(frozen=True)
class Footprint:
    cold_start_seconds: float
    peak_host_bytes: int


def of_engine(engine: str, subject: Subject, device: str, threads: int) -> Footprint:
    options = ["-m", subject.model, "--device", device, "--threads", threads, "--batch", 1, "--seconds", 0, "--json"]
    [measured] = json.loads(
        run_engine(engine, "bench", *options, "--precision", subject.precision, *subject.engine_arguments)
    )["batches"]
    return Footprint(measured["cold_start_ms"] / 1000, measured["peak_host_bytes"] or 0)


def of_pytorch(subject: Subject, device: str, threads: int) -> Footprint:
    # Through a shell that stays as its parent, because Linux would credit a direct child with this process's peak.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-m", __name__, subject.model, device, threads]
    launched = time.time()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise InputError(f"PyTorch failed on {subject.model}: {result.stderr.strip().rpartition(chr(10))[2]}")
    embedded, peak_bytes = json.loads(result.stdout)
    return Footprint(embedded - launched, peak_bytes)


@torch.no_grad()
def _embed_once(model: str, device: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    network = load_any(model).to(device)
    network(torch.randn(1, 3, network.form.height, network.form.width, device=device)).cpu()
    print(json.dumps([time.time(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))


if __name__ == "__main__":
    _embed_once(*sys.argv[1:])
