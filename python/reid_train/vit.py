"""A ReID vision transformer, with SANER's two LoRA adapters on its linear layers."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from .errors import InputError
from .variant import InputFormat

HEAD_SIZE = 64
MAX_TOKENS = 512
MAX_PATCH = 16
LARGE_PATCH = 32
ADAPTERS = ("retain", "forget")
# No adapter, one by name, or for each image whether it takes the forget adapter, as [N, 1, 1].
Route = str | Tensor | None
VIT_INPUT = InputFormat(height=256, width=128, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


@dataclass(frozen=True)
class VitShape:
    """The defaults are ViT-B/16."""

    width: int = 768
    depth: int = 12
    hidden: int = 3072
    patch: int = 16
    stride: int = 16
    epsilon: float = 1e-6

    @property
    def label(self) -> str:
        return f"vit-{self.depth}x{self.width}/{self.patch}"

    def grid(self, form: InputFormat) -> tuple[int, int]:
        rows, columns = ((side - self.patch) // self.stride + 1 for side in (form.height, form.width))
        if min(rows, columns) < 1 or rows * columns >= MAX_TOKENS:
            raise InputError(f"{form.height}x{form.width} gives {rows}x{columns} patches; 1 to {MAX_TOKENS - 1} fit")
        if max(self.patch, self.stride) > MAX_PATCH and not self.patch == self.stride == LARGE_PATCH:
            raise InputError(f"the engine runs patches and strides up to {MAX_PATCH}, or both of {LARGE_PATCH}")
        return rows, columns


def quick_gelu(x: Tensor) -> Tensor:
    """CLIP's activation."""
    return x * torch.sigmoid(1.702 * x)


class Lora(nn.Module):
    """(α / r) · (x · Aᵀ) · Bᵀ, with B starting at zero."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * (x @ self.down.T) @ self.up.T


class AdaptedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.adapters = nn.ModuleDict()

    def add_adapter(self, name: str, rank: int, scale: float) -> Lora:
        outputs, inputs = self.weight.shape
        self.adapters[name] = lora = Lora(inputs, outputs, rank, scale)
        return lora

    def forward(self, x: Tensor, adapter: Route) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        if adapter is None or not self.adapters:
            return y
        if isinstance(adapter, str):
            return y + self.adapters[adapter](x)
        # Both adapters as one pair of products, masked between them.
        retain, forget = (cast(Lora, self.adapters[name]) for name in ADAPTERS)
        mask = torch.cat(
            [
                (retain.scale * ~adapter).expand(-1, -1, len(retain.down)),
                (forget.scale * adapter).expand(-1, -1, len(forget.down)),
            ],
            dim=2,
        )
        narrow = functional.linear(x, torch.cat([retain.down, forget.down])) * mask.to(x.dtype)
        return y + functional.linear(narrow, torch.cat([retain.up, forget.up], dim=1))


class Block(nn.Module):
    def __init__(self, shape: VitShape) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(shape.width, shape.epsilon) for _ in range(2))
        self.qkv, self.proj = AdaptedLinear(shape.width, 3 * shape.width), AdaptedLinear(shape.width, shape.width)
        self.fc1, self.fc2 = AdaptedLinear(shape.width, shape.hidden), AdaptedLinear(shape.hidden, shape.width)

    def forward(self, x: Tensor, adapter: Route) -> Tensor:
        queries, keys, values = self.qkv(self.norm1(x), adapter).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        x = x + self.proj(attended.transpose(1, 2).flatten(2), adapter)
        return x + self.fc2(functional.gelu(self.fc1(self.norm2(x), adapter)), adapter)


class Vit(nn.Module):
    def __init__(self, shape: VitShape, form: InputFormat) -> None:
        super().__init__()
        if shape.width % HEAD_SIZE:
            raise InputError(f"a width of {shape.width} does not divide into heads of {HEAD_SIZE}")
        self.shape, self.form = shape, form
        rows, columns = shape.grid(form)
        self.patches = nn.Conv2d(3, shape.width, shape.patch, shape.stride)
        self.class_token = nn.Parameter(0.02 * torch.randn(shape.width))
        self.positions = nn.Parameter(0.02 * torch.randn(1 + rows * columns, shape.width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width, shape.epsilon)

    def linears(self) -> dict[str, AdaptedLinear]:
        return {name: module for name, module in self.named_modules() if isinstance(module, AdaptedLinear)}

    def add_adapters(self, first_block: int, attention_rank: int, mlp_rank: int, alpha: float, shared: bool) -> None:
        """Freezes the network. With `shared`, one adapter serves as both."""
        self.requires_grad_(False)
        for name, linear in self.linears().items():
            _, block, layer = name.split(".")
            if int(block) >= first_block:
                rank = mlp_rank if layer.startswith("fc") else attention_rank
                retain = linear.add_adapter("retain", rank, alpha / rank)
                linear.adapters["forget"] = retain if shared else linear.add_adapter("forget", rank, alpha / rank)

    def trunk_depth(self) -> int:
        """The number of blocks before the first adapter."""
        adapted = [int(name.split(".")[1]) for name, linear in self.linears().items() if linear.adapters]
        return min(adapted, default=self.shape.depth)

    def trunk(self, images: Tensor) -> Tensor:
        """The tokens that every adapter starts from."""
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(patches.shape[0], 1, -1), patches], dim=1) + self.positions
        for block in list(self.blocks)[: self.trunk_depth()]:
            x = block(x, None)
        return x

    def feature(self, x: Tensor, adapter: Route) -> Tensor:
        """The class token after the last layer norm, from the trunk's tokens."""
        for block in list(self.blocks)[self.trunk_depth() :]:
            x = block(x, adapter)
        return self.norm(x[:, 0])

    def forward(self, images: Tensor, adapter: Route = None) -> Tensor:
        """Unit embeddings of normalised NCHW images."""
        return functional.normalize(self.feature(self.trunk(images), adapter).float())
