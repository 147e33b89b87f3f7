"""One Calibrated Feature Decomposition module, written as its formulas read (docs/cfd.md)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

EPSILON = 1e-5
SQUEEZE_RATIO = 16

# How many consecutive images of a batch belong to each domain. None takes the mean path.
DomainCounts = Sequence[int] | None


def pixel_mean(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def pixel_variance(x: Tensor) -> Tensor:
    return (x - pixel_mean(x)).square().mean((2, 3), keepdim=True)


def per_channel(values: Tensor) -> Tensor:
    return values[..., None, None]


def scale_and_shift(norm: nn.BatchNorm1d | nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """What a batch norm multiplies by and adds, at inference."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    return scale, norm.bias - scale * norm.running_mean


class Calibrated(nn.Module):
    """What CSBN and CIN share: a centring term before the norm and a sigmoid gate after it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(channels))
        self.gate_weight = nn.Parameter(torch.zeros(channels))
        self.gate_bias = nn.Parameter(torch.ones(channels))

    def centred(self, x: Tensor) -> Tensor:
        return x + per_channel(self.centre) * pixel_mean(x)

    def gate(self, centred: Tensor) -> Tensor:
        return torch.sigmoid(per_channel(self.gate_weight) * centred + per_channel(self.gate_bias))


class Csbn(Calibrated):
    """Calibrated batch norm with its own weights and statistics for each domain."""

    def __init__(self, channels: int, domains: int) -> None:
        super().__init__(channels)
        self.domains = nn.ModuleList(nn.BatchNorm2d(channels, EPSILON) for _ in range(domains))
        # Cameras added after training have a row, but stay out of the mean path.
        self.trained = [True] * domains

    def rows(self) -> list[nn.BatchNorm2d]:
        return [norm for norm in self.domains if isinstance(norm, nn.BatchNorm2d)]

    def normalise(self, centred: Tensor, counts: DomainCounts) -> Tensor:
        if counts is not None:
            parts = zip(self.domains, centred.split(list(counts)), strict=True)
            return torch.cat([norm(part) for norm, part in parts if len(part)])
        pairs = [scale_and_shift(norm) for norm, trained in zip(self.rows(), self.trained, strict=True) if trained]
        scale, shift = (torch.stack(rows).mean(0) for rows in zip(*pairs, strict=True))
        return per_channel(scale) * centred + per_channel(shift)

    def forward(self, x: Tensor, counts: DomainCounts) -> Tensor:
        centred = self.centred(x)
        return self.normalise(centred, counts) * self.gate(centred)


class Cin(Calibrated):
    """Calibrated instance norm."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        centred = self.centred(x)
        # The statistics are those of x: the centred map's own mean would cancel `centre`.
        standard = (centred - pixel_mean(x)) / torch.sqrt(pixel_variance(x) + EPSILON)
        return (per_channel(self.weight) * standard + per_channel(self.bias)) * self.gate(centred)


class InstanceNorm(nn.Module):
    """Plain instance norm. Unlike PyTorch's, it takes a map of one pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        standard = (x - pixel_mean(x)) / torch.sqrt(pixel_variance(x) + EPSILON)
        return per_channel(self.weight) * standard + per_channel(self.bias)


class SpatialGate(nn.Module):
    """CBAM's spatial attention."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)
        self.bn = nn.BatchNorm2d(1, EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        summary = torch.cat([x.amax(1, keepdim=True), x.mean(1, keepdim=True)], dim=1)
        return torch.sigmoid(self.bn(self.conv(summary)))


class Split(nn.Module):
    """The mask that divides a feature map in two: squeeze-and-excitation, optionally times a spatial gate."""

    def __init__(self, channels: int, spatial: bool) -> None:
        super().__init__()
        hidden = max(channels // SQUEEZE_RATIO, 1)
        self.fc1 = nn.Linear(channels, hidden)
        self.fc2 = nn.Linear(hidden, channels)
        self.spatial: nn.Module | None = SpatialGate() if spatial else None

    def channel_gate(self, means: Tensor) -> Tensor:
        return torch.sigmoid(self.fc2(torch.relu(self.fc1(means))))

    def forward(self, x: Tensor) -> Tensor:
        mask = per_channel(self.channel_gate(x.mean((2, 3))))
        return mask if self.spatial is None else mask * self.spatial(x)


def make_norm(kind: str, channels: int, domains: int) -> nn.Module:
    match kind:
        case "csbn":
            return Csbn(channels, domains)
        case "cin":
            return Cin(channels)
        case "bn":
            return nn.BatchNorm2d(channels, EPSILON)
        case "in":
            return InstanceNorm(channels)
        case "none":
            return nn.Identity()
    raise ValueError(f"unknown norm {kind!r}")


class CfdModule(nn.Module):
    def __init__(self, csbn: nn.Module, splits: Sequence[Split], cin: nn.Module) -> None:
        super().__init__()
        self.csbn = csbn
        self.split1 = splits[0]
        self.split2 = splits[1] if len(splits) == 2 else None
        self.cin = cin

    def splits(self) -> list[Split]:
        return [self.split1] if self.split2 is None else [self.split1, self.split2]

    def forward(self, x: Tensor, counts: DomainCounts = None) -> tuple[Tensor, Tensor]:
        """Returns the next stage's input, and the pooled domain features that the domain head classifies."""
        calibrated = self.csbn(x, counts) if isinstance(self.csbn, Csbn) else self.csbn(x)  # T
        first_mask = self.split1(calibrated)
        relevant = first_mask * calibrated  # R
        domain_only = (1 - first_mask) * calibrated  # R⁻
        if self.split2 is None:
            return self.cin(relevant), domain_only.mean((2, 3))
        second_mask = self.split2(relevant)
        entangled = second_mask * relevant  # R*
        identity_only = (1 - second_mask) * relevant  # R⁺
        return self.cin(identity_only) + entangled, (domain_only + entangled).mean((2, 3))
