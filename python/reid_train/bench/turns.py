"""Times the engine and its peers by turns, so that each meets the same noise."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from ..errors import InputError
from .peers import Peer
from .subject import Subject, repeated
from .work import Work

ENGINE = "reid-engine"
IN_FLOAT = "engine, float"
# Lets the last runner's threads stop spinning.
PAUSE_SECONDS = 0.1
TURN_SECONDS = 0.2
WARM_UP_CALLS = 3
# The engine's bound is for fp32 sums and statistics, which a peer may not keep.
PEER_LENIENCE = 5

# Makes so many calls, and returns their seconds.
Turn = Callable[[int], float]


@dataclass
class Runner:
    name: str
    # From fp32 PyTorch's embeddings.
    distance: float | None = None
    # Why it was not timed.
    problem: str | None = None
    # For one call, in each round.
    seconds: list[float] = field(default_factory=list)


@dataclass
class Race:
    batch: int
    device: str
    # The engine is first.
    runners: list[Runner]

    def speed_up_over(self, peer: Runner) -> list[float]:
        """The quartiles of each round's ratio."""
        ratios = [theirs / ours for theirs, ours in zip(peer.seconds, self.runners[0].seconds, strict=True)]
        return statistics.quantiles(ratios, method="inclusive")


@contextmanager
def engine_turns(command: Sequence[object]) -> Iterator[tuple[str, Tensor, Turn]]:
    """The engine's device, its embeddings, and its turn."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*map(str, command), "--turns"], stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:

        def answer() -> str:
            assert process.stdout and process.stderr
            if line := process.stdout.readline():
                return line
            raise InputError(f"{command[0]} failed: {' '.join(process.stderr.read().split())}")

        def turn(calls: int) -> float:
            print(calls, file=process.stdin, flush=True)
            return float(answer())

        opening = json.loads(answer())
        yield opening["device"], torch.tensor(opening["embeddings"]), turn


def peer_turns(peer: Peer, work: Work) -> tuple[Tensor, Turn]:
    call = peer.start(work)

    def turn(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    turn(WARM_UP_CALLS if work.device == "cuda" else 1)
    return call().float().cpu(), turn


@torch.no_grad()
def race(
    engine: str, subject: Subject, peers: Sequence[Peer], device: str, batch: int, threads: int, rounds: int
) -> Race:
    """Whoever disagrees with fp32 PyTorch is not timed. If that is the engine, nobody is.

    8 bits and a peer's own choice of precision have no bound, so there each embedding must only be nearer to its own
    picture's than to any other's.
    """
    expected, own_pictures = (repeated(rows, batch) for rows in (subject.expected, torch.arange(len(subject.expected))))
    runners: list[Runner] = []
    timed: list[tuple[Runner, Turn]] = []

    def enter(name: str, embeddings: Tensor, turn: Turn, bound: float | None) -> None:
        distance = float((embeddings - expected).norm(dim=1).max())
        runners.append(runner := Runner(name, distance))
        if bound is not None and not distance <= bound:
            runner.problem = f"it differs from fp32 PyTorch by more than {bound:.1e}"
        elif not torch.equal(torch.cdist(embeddings, subject.expected).argmin(1), own_pictures):
            runner.problem = f"it is {distance:.2f} from fp32 PyTorch, and nearer to another picture's embedding"
        else:
            timed.append((runner, turn))

    options = ["-m", subject.model, "--device", device, "--batch", batch, "--threads", threads]
    command, is_float = [engine, "bench", *options, *subject.engine_arguments], subject.calibration is None
    with ExitStack() as stack:
        description, embeddings, turn = stack.enter_context(engine_turns([*command, "--precision", subject.precision]))
        enter(ENGINE, embeddings, turn, subject.bound if is_float else None)
        if not timed:
            return Race(batch, description, runners)
        if not is_float:
            enter(IN_FLOAT, *stack.enter_context(engine_turns([*command, "--precision", "float"]))[1:], subject.bound)
        # Dynamo limits how often one function is compiled. A reset between peers would drop the earlier one's code.
        torch.compiler.reset()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work = Work.on(device, subject.network, repeated(subject.images, batch), threads, scratch)
        work = replace(work, calibration=subject.calibration)
        for peer in peers:
            if module := peer.missing_module():
                runners.append(Runner(peer.title, problem=f"{module} is not installed"))
                continue
            print(f"batch {batch}: preparing {peer.title}", file=sys.stderr)
            bound = PEER_LENIENCE * subject.bound if is_float and not peer.chooses_precision else None
            try:
                enter(peer.title, *peer_turns(peer, work), bound)
            # Runtimes raise kinds of their own, and one that fails should not end the comparison.
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                runners.append(Runner(peer.title, problem=f"{type(error).__name__}: {cause}"))
        take_turns(timed, rounds)
    return Race(batch, description, runners)


def take_turns(timed: Sequence[tuple[Runner, Turn]], rounds: int) -> None:
    entries = [(runner, turn, max(round(TURN_SECONDS / turn(1)), 1)) for runner, turn in timed]
    for first in range(rounds):
        # Each round starts with another runner.
        for place in range(first, first + len(entries)):
            runner, turn, calls = entries[place % len(entries)]
            time.sleep(PAUSE_SECONDS)
            runner.seconds.append(turn(calls) / calls)
