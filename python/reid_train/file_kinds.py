"""Recognises the files that the commands write, when they are whole."""

import json
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch

from .checkpoint import read_metadata
from .export import is_model
from .files import Kind

# How a whole PNG, SVG and PDF end.
PLOT_ENDINGS = (b"IEND\xaeB`\x82", b"</svg>", b"%%EOF")


def _is_plot(path: Path) -> bool:
    """Matplotlib signs its files, which tells a plot from a photograph."""
    content = path.read_bytes()
    return b"Matplotlib v" in content and content.rstrip().endswith(PLOT_ENDINGS)


def _is_run_summary(path: Path) -> bool:
    try:
        summary = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(summary, dict) and {"steps_done", "settings"} <= summary.keys()


MODEL = Kind("model", lambda path: is_model(read_metadata(path)))
WEIGHTS = Kind("set of weights from `reid-train cfd`", lambda path: "domain_names" in read_metadata(path))
PLOT = Kind("plot", _is_plot)
RUN_SUMMARY = Kind("summary of a run", _is_run_summary)


def log_of(loss_names: Sequence[str]) -> Kind:
    header = ",".join(["step", *loss_names]).encode()
    return Kind("log of this command's losses", lambda path: path.read_bytes().splitlines()[0] == header)


def checkpoint_of(command: str) -> Kind:
    def holds(path: Path) -> bool:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            # Only `cfd` does not record its name.
            return "objective" in state and state["settings"].get("command", "cfd") == command
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, TypeError, AttributeError):
            return False

    return Kind(f"checkpoint of `reid-train {command}`", holds)
