"""The resumable AdamW loop that `vit` and `saner` share."""

import argparse
import io
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .checkpoint import read_pickle
from .errors import InputError
from .files import write_whole
from .options import number

# Options that may differ when a run is resumed.
INCIDENTAL = {"output", "device", "save_every", "engine", "false_route_rate", "min_recall"}
LOG_FILE_INTERVAL_SECONDS = 30


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="a run there is resumed")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--save-every", type=number(int, 1), default=200, metavar="STEPS", help="default: 200")
    parser.add_argument("--seed", type=number(int, 0, 2**31), default=0, help="default: 0")
    parser.add_argument("--engine", metavar="PROGRAM", help="default: $REID_ENGINE, then PATH")


def chosen_device(arguments: argparse.Namespace) -> torch.device:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: PyTorch finds no GPU")
    return torch.device("cuda" if arguments.device != "cpu" and torch.cuda.is_available() else "cpu")


def fit(
    objective: nn.Module,
    losses_of: Callable[[int, torch.Generator], dict[str, Tensor]],
    arguments: argparse.Namespace,
    steps: int,
    warm_up: int = 0,
    weight_decay: float = 0.0,
    rate_factor: Callable[[str, Tensor], float] = lambda name, parameter: 1.0,
) -> None:
    """Minimises the sum of `losses_of(step, generator)` under cosine decay, with its files in `--output`."""
    trained = [(name, parameter) for name, parameter in objective.named_parameters() if parameter.requires_grad]
    # Checkpoints number the matrices first.
    groups: list[dict[str, Any]] = [
        {
            "params": [parameter],
            "weight_decay": weight_decay * (parameter.ndim > 1),
            "factor": rate_factor(name, parameter),
        }
        for name, parameter in sorted(trained, key=lambda named: named[1].ndim <= 1)
    ]
    optimiser, on_gpu = torch.optim.AdamW(groups, fused=True), trained[0][1].is_cuda
    scaler = torch.amp.GradScaler(enabled=on_gpu)
    parts: dict[str, Any] = {"objective": objective, "optimiser": optimiser, "scaler": scaler}
    settings = {name: str(value) for name, value in vars(arguments).items() if name not in INCIDENTAL}
    checkpoint = arguments.output / "checkpoint.pth"
    history = _resume(checkpoint, settings, parts) if checkpoint.exists() else []
    if not checkpoint.exists():
        if (model := arguments.output / "model.safetensors").exists():
            raise InputError(f"{model} exists and would be overwritten; choose another --output")
        _save(checkpoint, settings, parts, history)  # finds an unwritable folder now, not hours later

    interval = 0.5 if sys.stderr.isatty() else LOG_FILE_INTERVAL_SECONDS
    progress = tqdm(range(len(history), steps), initial=len(history), total=steps, unit="step", mininterval=interval)
    for step in progress:
        with torch.autocast("cuda", torch.float16, enabled=on_gpu):
            losses = losses_of(step, torch.Generator().manual_seed(arguments.seed * 1_000_003 + step))
        total = torch.stack(list(losses.values())).sum()
        if not total.isfinite():
            raise InputError(f"the loss is not finite at step {step + 1}; start again with a lower --rate")
        scaler.scale(total).backward()
        for group in optimiser.param_groups:
            group["lr"] = (
                group["factor"]
                * arguments.rate
                * min((step + 1) / (warm_up + 1), (1 + math.cos(math.pi * step / steps)) / 2)
            )
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        history.append({name: loss.item() for name, loss in losses.items()})
        progress.set_postfix(history[-1], refresh=False)
        if len(history) % arguments.save_every == 0 or len(history) == steps:
            _save(checkpoint, settings, parts, history)


def _resume(checkpoint: Path, settings: dict[str, str], parts: dict[str, Any]) -> list[dict[str, float]]:
    state = read_pickle(checkpoint)
    earlier = state.get("settings", {}) if isinstance(state, dict) else {}
    if changed := [name for name, value in settings.items() if earlier.get(name) != value]:
        raise InputError(f"{checkpoint} is of a run with another {changed[0]}; choose another --output")
    # Only the moments are state. How parameters are grouped follows from the settings.
    state["optimiser"]["param_groups"] = parts["optimiser"].state_dict()["param_groups"]
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return state["history"]


def _save(checkpoint: Path, settings: dict[str, str], parts: dict[str, Any], history: list[dict[str, float]]) -> None:
    content = io.BytesIO()
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save(state | {"settings": settings, "history": history}, content)
    write_whole(checkpoint, content.getvalue())
    if history:
        rows = [",".join(map(str, [step, *losses.values()])) for step, losses in enumerate(history, 1)]
        write_whole(
            checkpoint.with_name("losses.csv"), "\n".join([",".join(["step", *history[0]]), *rows, ""]).encode()
        )
