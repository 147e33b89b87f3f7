"""The optimisers of a recipe, and its learning-rate schedule."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .objective import Objective
from .recipe import Recipe

OPTIMISERS = ("adam", "adamw", "muon")
MUON_MOMENTUM = 0.9
# About the size of Adam's steps, so that one learning rate serves both.
MUON_UPDATE_RMS = 0.3
# Directions this much weaker than the average are noise, and are not raised to full length.
MUON_DAMPING = 1e-2
# With a short schedule, what starts from nothing has to move faster than what is pretrained.
NEW_PARAMETER_RATE_FACTOR = 3.0


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values levelled to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    # On a CPU in fp32, one eigendecomposition costs a third of the usual Newton-Schulz iteration.
    energies, directions = torch.linalg.eigh(matrix @ matrix.T)
    gains = (energies.clamp(min=0) + MUON_DAMPING * energies.mean() + 1e-30).rsqrt()
    return (directions * gains) @ directions.T @ matrix


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised for each convolution (Jordan et al., 2024), with decoupled weight decay."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - MUON_MOMENTUM)
                # Flattened in the order that the weight is stored in, to save two slow transpositions.
                order = (2, 3, 1, 0) if weight.stride(0) == 1 else (0, 2, 3, 1)
                ahead = weight.grad.lerp(state["momentum"], MUON_MOMENTUM).permute(order)
                matrix = ahead.flatten(0, 2) if order[-1] == 0 else ahead.flatten(1)
                size = group["lr"] * MUON_UPDATE_RMS * math.sqrt(max(matrix.shape))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.permute(order).sub_(orthogonalised(matrix).reshape(ahead.shape), alpha=size)


def make_optimisers(objective: Objective, recipe: Recipe) -> list[Optimizer]:
    """Each group carries its `peak_lr`, which the training loop scales by `rate_factor`."""
    learning = {name: value for name, value in objective.named_parameters() if value.requires_grad}

    def group(parameters: list[Any], rate: float, weight_decay: float) -> dict[str, Any]:
        return {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": weight_decay}

    if recipe.optimiser == "adam":
        return [torch.optim.Adam([group(list(learning.values()), recipe.rate, recipe.weight_decay)], fused=True)]
    convs = [value for name, value in learning.items() if "backbone." in name and value.ndim == 4]
    others = [value for name, value in learning.items() if "backbone." not in name or value.ndim != 4]
    conv_group = group(convs, recipe.rate, recipe.weight_decay)
    other_group = group(others, NEW_PARAMETER_RATE_FACTOR * recipe.rate, 0.0)
    if recipe.optimiser == "muon":
        return [Muon([conv_group], {}), torch.optim.AdamW([other_group], fused=True)]
    return [torch.optim.AdamW([conv_group, other_group], fused=True)]


def rate_factor(step: int, steps: int, warm_up: float) -> float:
    """Rises in a line from 0 to 1 over the warm-up, then falls in a line to 0."""
    rising = max(round(warm_up * steps), 1)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising + 1)
