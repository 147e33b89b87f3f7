"""`reid-train saner`."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..datasets.domains import read_source, source_paths
from ..datasets.layouts import Sample
from ..engine import find_engine, run_engine
from ..errors import InputError
from ..files import OWNER_ONLY, Outputs, write_whole
from ..fitting import fit
from ..options import add_run_options, chosen_device, number
from ..training.loop import claim_run
from ..training.saner import WEIGHTS, Pool, SanerLosses
from ..vit_file import export_vit, load_vit, stored_precision

MAX_RANK = 16
CALIBRATION_IMAGES = 2000


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="MODEL", help="a ViT from `reid-train vit` or `reid-train import`")
    parser.add_argument("--retain", required=True, metavar="DATA", help="people who stay matchable")
    parser.add_argument("--forget", required=True, metavar="DATA", help="people to forget; their labels name them")
    add_run_options(parser)
    parser.add_argument("--shared-adapter", action="store_true", help="one adapter for both, the paper's baseline")
    count, rank = number(int, 1), number(int, 1, MAX_RANK + 1)
    for flag, kind, default, meaning in [
        ("--steps", count, 3000, "of training"),
        ("--rate", number(float, 0), 3e-4, "peak learning rate"),
        ("--retained-images", number(int, 2), 48, "in a step"),
        ("--forgotten-images", number(int, 2), 32, "in a step"),
        ("--push-after", number(int, 0), 100, "steps before the push terms start"),
        ("--first-block", number(int, 0), 0, "the first with adapters; those before it run once"),
        ("--attention-rank", rank, 4, "of the attention projections' adapters"),
        ("--mlp-rank", rank, 8, "of the MLP's adapters"),
        ("--alpha", number(float, 0), 32.0, "LoRA's α"),
        ("--min-recall", number(float, 0), 0.5, "as in `reid-engine forget add`"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument(
        "--false-route-rate",
        type=number(float, 1 / CALIBRATION_IMAGES, 1),
        help="calibrate the threshold on retained images (default: the highest cosine between two prototypes)",
    )


def _write_policy(
    engine: str, arguments: argparse.Namespace, forgotten: Sequence[Sample], retained: Sequence[Sample]
) -> Path:
    """Through the engine, whose checks on a policy then hold for this one too."""
    policy, rate = arguments.output / "policy.safetensors", arguments.false_route_rate
    common = ["-m", arguments.output / "model.safetensors", "--min-recall", arguments.min_recall]
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch) / policy.name
        for person in sorted({sample.person for sample in forgotten}):
            images = [sample.path for sample in forgotten if sample.person == person]
            flags = ["--trained", "--exact-name", "--threshold=-1" if rate else "--paper-threshold"]
            run_engine(engine, "forget", "add", *flags, *common, "--", draft, person, *images)
        if rate:
            images = [sample.path for sample in retained[:: max(len(retained) // CALIBRATION_IMAGES, 1)]]
            report = run_engine(
                engine, "forget", "calibrate", *common, "--false-route-rate", rate, "--", draft, *images
            )
            print(report, end="", file=sys.stderr)
        write_whole(policy, draft.read_bytes(), OWNER_ONLY)
    return policy


def run(arguments: argparse.Namespace) -> int:
    engine, device = find_engine(arguments.engine), chosen_device(arguments)
    if engine is None:
        raise InputError("reid-engine writes the policy, and is not on PATH; give --engine or set REID_ENGINE")
    _, retained = read_source(arguments.retain, with_test=False)
    _, forgotten = read_source(arguments.forget, with_test=False, least_people=1)
    pictures = (sample.path for sample in retained + forgotten)
    outputs = Outputs([arguments.base, *source_paths([arguments.retain, arguments.forget]), *pictures], arguments.force)
    outputs.claim_new(arguments.output / "policy.safetensors", "people may have been added to it")
    resuming = claim_run(outputs, arguments.output, "saner", list(WEIGHTS))
    people = {sample.person for sample in forgotten}
    if both := sorted(people & {sample.person for sample in retained}):
        raise InputError(f"{both[0]!r} is in both {arguments.retain} and {arguments.forget}; remove or rename one")
    if len(people) == 1 and not arguments.false_route_rate:
        raise InputError(f"{arguments.forget} has one person, whose threshold needs --false-route-rate")

    network = load_vit(arguments.base)
    if network.trunk_depth() < network.shape.depth or arguments.first_block >= network.shape.depth:
        raise InputError(f"{arguments.base}: needs no adapters yet, and more than {arguments.first_block} blocks")
    precision = stored_precision(arguments.base)  # kept, so that the frozen model is still the base
    torch.manual_seed(arguments.seed)
    ranks = arguments.attention_rank, arguments.mlp_rank
    network.add_adapters(arguments.first_block, *ranks, arguments.alpha, arguments.shared_adapter)
    objective = SanerLosses(network).to(device)
    numbers: dict[str, int] = {}
    pools = [
        (Pool(retained, numbers), arguments.retained_images),
        (Pool(forgotten, numbers), arguments.forgotten_images),
    ]

    def losses_of(step: int, generator: torch.Generator) -> dict[str, Tensor]:
        sides = [pool.draw(count, network.form, device, generator) for pool, count in pools]
        return objective(*sides, pushing=step >= arguments.push_after)

    fit(objective, losses_of, arguments, arguments.steps, resume=resuming)
    export_vit(network, model := arguments.output / "model.safetensors", precision)
    print(f"wrote {model}", file=sys.stderr)
    print(f"wrote {_write_policy(engine, arguments, forgotten, retained)}", file=sys.stderr)
    return 0
