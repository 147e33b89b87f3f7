"""`reid-train vit`."""

import argparse
import sys
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from .augment import AUGMENTATIONS, augment
from .batches import Batches
from .domains import load_domains
from .engine import check_parity, find_engine
from .errors import InputError
from .fitting import add_run_options, chosen_device, fit
from .images import normalise, unit_range
from .objective import COSINE_SCALE, LABEL_SMOOTHING, batch_hard_triplet
from .options import listed, number, size
from .recipe import Recipe
from .vit import VIT_INPUT, Vit
from .vit_file import export_vit
from .vit_pretrained import pretrained_vit

WEIGHT_DECAY = 0.05
USUAL_WEIGHT = 0.02
# Each block learns at this share of the rate of the one after it.
BLOCK_DECAY = 0.9
CLASSIFIER_FACTOR = 10.0


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="[NAME=]DATA", help="a data set's folder, or a CSV")
    add_run_options(parser)
    parser.add_argument(
        "--backbone",
        default="google/vit-base-patch16-224",
        help="a hub repository or a folder, of a ViT or DINOv2 (default: %(default)s)",
    )
    parser.add_argument("--size", type=size, default=(256, 128), metavar="HxW", help="default: 256x128")
    parser.add_argument("--stride", type=number(int, 1), help="between patches (default: no overlap)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=number(int, 1), default=60, help="default: 60")
    length.add_argument("--steps", type=number(int, 1))
    parser.add_argument("--people", type=listed(number(int, 2)), default=(16,), help="in a step, from each set (16)")
    parser.add_argument("--rate", type=number(float, 0), default=1e-4, help="peak learning rate (default: 1e-4)")


class Identities(nn.Module):
    """A cosine classifier behind a batch-norm neck. Both losses see the neck's output, which cannot collapse."""

    met: Tensor

    def __init__(self, network: Vit, people: int) -> None:
        super().__init__()
        self.network = network
        self.neck = nn.BatchNorm1d(network.shape.width, affine=False, momentum=0.05)
        self.classifier = nn.Parameter(torch.randn(people, network.shape.width) / network.shape.width**0.5)
        self.register_buffer("met", torch.zeros(people, dtype=torch.bool))

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        necked = functional.normalize(self.neck(self.network.feature(self.network.trunk(images), None).float()))
        self.meet(necked, labels)
        logits = COSINE_SCALE * necked @ functional.normalize(self.classifier).T
        return {
            "identity": functional.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING),
            "triplet": batch_hard_triplet(necked, labels),
        }

    @torch.no_grad()
    def meet(self, necked: Tensor, labels: Tensor) -> None:
        """Starts each new person's row at their mean feature, which a short run would not otherwise reach."""
        for label in labels[~self.met[labels]].unique():
            self.classifier[label] = functional.normalize(necked[labels == label].mean(0), dim=0)
        self.met[labels] = True

    def rate_factor(self, name: str, parameter: Tensor) -> float:
        """Adam's steps ignore a matrix's size, and would wreck the small ones that DINOv2's layer scales leave."""
        depth, path = self.network.shape.depth, name.split(".")
        if name == "classifier":
            return CLASSIFIER_FACTOR
        level = int(path[2]) + 1 if path[1] == "blocks" else depth if path[1] == "norm" else 0
        size = float(parameter.detach().square().mean().sqrt()) / USUAL_WEIGHT if parameter.ndim > 1 else 1.0
        return min(size, 1.0) * BLOCK_DECAY ** (depth - level)

    @torch.no_grad()
    def fold_neck(self) -> None:
        """Makes the neck part of the last layer norm."""
        assert self.neck.running_mean is not None and self.neck.running_var is not None
        scale = (self.neck.running_var + self.neck.eps).rsqrt()
        self.network.norm.weight.mul_(scale)
        self.network.norm.bias.sub_(self.neck.running_mean).mul_(scale)


def run(arguments: argparse.Namespace) -> int:
    engine, device = find_engine(arguments.engine), chosen_device(arguments)
    form = replace(VIT_INPUT, height=arguments.size[0], width=arguments.size[1])
    domains = load_domains(arguments.data)
    batches = Batches(domains, Recipe(people=arguments.people, seed=arguments.seed), form)
    torch.manual_seed(arguments.seed)
    network = pretrained_vit(arguments.backbone, form, arguments.stride)
    objective = Identities(network, sum(len(domain.people) for domain in domains)).to(device)

    def losses_of(step: int, generator: torch.Generator) -> dict[str, Tensor]:
        if isinstance(batch := batches[step], InputError):
            raise batch
        pixels, labels = (tensor.to(device) for tensor in batch)
        images = normalise(augment(unit_range(pixels), AUGMENTATIONS["paper"], generator), form)
        return objective(images, labels)

    steps = arguments.steps or arguments.epochs * batches.steps_per_epoch
    fit(
        objective,
        losses_of,
        arguments,
        steps,
        warm_up=steps // 20,
        weight_decay=WEIGHT_DECAY,
        rate_factor=objective.rate_factor,
    )
    objective.fold_neck()
    model = arguments.output / "model.safetensors"
    export_vit(network, model)
    print(f"wrote {model}", file=sys.stderr)
    return check_parity(engine, model, form, [path for path, _ in batches.choose(0)])
