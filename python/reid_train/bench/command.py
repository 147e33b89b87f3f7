"""The options of `reid-train bench`, and its course."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from ..engine import find_engine
from ..errors import InputError
from ..file_kinds import PLOT
from ..files import Outputs, write_whole
from ..fitting import chosen_device
from ..options import listed, number
from . import footprint, report
from .peers import INT8_PEERS, PEERS
from .subject import RANDOM_MODELS, in_8_bits, is_quantised, prepare, write_random_model
from .turns import ENGINE, race


def _peer(name: str) -> str:
    if name not in PEERS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PEERS)}")
    return name


def add_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-m", "--model", type=Path, help="a model file")
    source.add_argument("--arch", choices=RANDOM_MODELS, default="cfd-r50", help="or random weights (default: cfd-r50)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--precision", choices=("float", "int8"), help="default: int8 for a model from `quantize`")
    parser.add_argument("--batch", type=listed(number(int, 1)), default=(1, 8), metavar="N,...", help="default: 1,8")
    parser.add_argument(
        "--threads", type=number(int, 1), default=len(os.sched_getaffinity(0)), help="default: one for each core"
    )
    parser.add_argument("--rounds", type=number(int, 2), default=15, help="turns that each takes (default: 15)")
    parser.add_argument("--peers", type=listed(_peer), default=tuple(PEERS), help=f"default: {','.join(PEERS)}")
    parser.add_argument("--no-footprint", action="store_true", help="leave out cold start and peak memory")
    parser.add_argument("--chart", type=Path, default=Path("bench.png"), metavar="PNG", help="default: bench.png")
    parser.add_argument("--json", action="store_true", help="print every round's times, in place of the table")
    parser.add_argument("--engine", metavar="PROGRAM", help="default: $REID_ENGINE, then PATH")


def run(arguments: argparse.Namespace) -> int:
    engine, device, threads = find_engine(arguments.engine), chosen_device(arguments).type, arguments.threads
    if engine is None:
        raise InputError("reid-engine is not on PATH; give --engine or set REID_ENGINE")
    if arguments.chart.suffix.lower() != ".png":
        raise InputError(f"{arguments.chart}: the chart's name must end in .png")
    Outputs([arguments.model], arguments.force).claim(arguments.chart, PLOT)
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model or write_random_model(arguments.arch, Path(scratch) / "model.safetensors")
        subject = prepare(engine, model, device == "cuda", Path(scratch))
        is_int8 = arguments.precision == "int8" if arguments.precision else is_quantised(engine, model)
        subject, known = (in_8_bits(engine, subject, Path(scratch)), INT8_PEERS) if is_int8 else (subject, PEERS)
        peers = [known[name] for name in arguments.peers if name in known and device in known[name].devices]
        races = [race(engine, subject, peers, device, batch, threads, arguments.rounds) for batch in arguments.batch]
        footprints = {}
        if not arguments.no_footprint:
            footprints[ENGINE] = footprint.of_engine(engine, subject, device, threads)
            footprints[PEERS["eager"].title] = footprint.of_pytorch(subject, device, threads)

    name, precision = (
        arguments.model.name if arguments.model else arguments.arch,
        "int8" if is_int8 else "fp16" if device == "cuda" else "fp32",
    )
    title = f"{name} in {precision} on {races[0].device}, PyTorch {torch.__version__}"
    if arguments.json:
        measured = {
            "races": [asdict(race) for race in races],
            "footprints": {name: asdict(value) for name, value in footprints.items()},
        }
        print(json.dumps({"title": title} | measured))
    else:
        print(report.table(title, races, footprints))
    if any(race.runners[0].problem for race in races):
        return 1
    write_whole(arguments.chart, report.chart(title, races))
    print(f"wrote {arguments.chart}", file=sys.stderr)
    return 0
