"""The whole network: a ResNet with CFD modules after its stages, GeM pooling and a batch-norm neck."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .backbone import ResNet
from .cfd import CfdModule, DomainCounts, Split, make_norm
from .variant import Variant

GEM_FLOOR = 1e-6


class Gem(nn.Module):
    """Generalised mean over pixels, with a learnt exponent."""

    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.tensor([3.0]))

    def forward(self, x: Tensor) -> Tensor:
        # In fp32, because cubes overflow fp16 above 40.
        return x.float().clamp(min=GEM_FLOOR).pow(self.p).mean((2, 3)).pow(1 / self.p)


class Features(NamedTuple):
    pooled: Tensor
    necked: Tensor
    domain: dict[str, Tensor]  # keyed as `CfdNetwork.cfd` is


class CfdNetwork(nn.Module):
    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.variant = variant
        self.backbone = ResNet(variant.arch, variant.width, variant.stem, variant.max_pool, variant.ibn)
        self.cfd = nn.ModuleDict()
        for index, channels in enumerate(self.backbone.stage_channels):
            if index + 1 in variant.stages:
                self.cfd[str(index)] = CfdModule(
                    make_norm(variant.csbn, channels, variant.domains),
                    [Split(channels, variant.mask == "sc") for _ in range(variant.splits)],
                    make_norm(variant.cin, channels, variant.domains),
                )
        self.pool = Gem()
        self.neck = nn.BatchNorm1d(self.backbone.stage_channels[-1])

    def cfd_modules(self) -> dict[int, CfdModule]:
        """The modules by the index of their stage, from 0."""
        return {int(key): module for key, module in self.cfd.items() if isinstance(module, CfdModule)}

    def features(self, images: Tensor, counts: DomainCounts = None) -> Features:
        x = self.backbone.stem(images)
        domain = {}
        for index, stage in enumerate(self.backbone.stages()):
            x = stage(x)
            if (key := str(index)) in self.cfd:
                x, domain[key] = self.cfd[key](x, counts)
        pooled = self.pool(x)
        return Features(pooled, self.neck(pooled), domain)

    def forward(self, images: Tensor, counts: DomainCounts = None) -> Tensor:
        """Unit embeddings of normalised NCHW images."""
        return functional.normalize(self.features(images, counts).necked)
