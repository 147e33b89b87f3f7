"""What every peer is given: the network and one batch, on the device and in the precision of the race."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

# Runs the network on an input that is already on its device, and waits for it. The embeddings stay there.
Call = Callable[[], Tensor]
INPUT, OUTPUT = "images", "embeddings"


class FromNhwc(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.permute(0, 3, 1, 2))


@dataclass
class Work:
    network: nn.Module
    images: Tensor
    threads: int
    scratch: Path
    device: str
    # In a race in 8 bits, the pictures that ranges are measured on.
    calibration: Tensor | None = None

    @staticmethod
    def on(device: str, network: nn.Module, images: Tensor, threads: int, scratch: Path) -> "Work":
        precision = torch.float16 if device == "cuda" else torch.float32
        network, images = copy.deepcopy(network).to(device, precision), images.to(device, precision).contiguous()
        return Work(network, images, threads, scratch, device)

    @property
    def is_transformer(self) -> bool:
        return any(isinstance(module, nn.LayerNorm) for module in self.network.modules())

    def calibration_batches(self) -> Iterator[NDArray[Any]]:
        """Of the export's fixed size."""
        assert self.calibration is not None
        for start in range(0, len(self.calibration), len(self.images)):
            rows = torch.arange(start, start + len(self.images)) % len(self.calibration)
            yield self.calibration[rows].to(self.images.dtype).contiguous().numpy()

    def channels_last(self) -> "Work":
        network = copy.deepcopy(self.network).to(memory_format=torch.channels_last)
        return replace(self, network=network, images=self.images.contiguous(memory_format=torch.channels_last))

    def nhwc_input(self) -> "Work":
        """ONNX has no strides, so NHWC is said with a transpose, which cancels against a runtime's own."""
        (scratch := self.scratch / "nhwc").mkdir(exist_ok=True)
        images = self.images.permute(0, 2, 3, 1).contiguous()
        # The exporter gives every layer the outermost module's mode when it is done.
        return replace(self, network=FromNhwc(self.network).eval(), images=images, scratch=scratch)

    @cached_property
    def onnx(self) -> Path:
        """With a fixed batch size, which suits every runtime best."""
        path = self.scratch / "network.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.network, (self.images,), path, input_names=[INPUT], output_names=[OUTPUT], dynamo=False
            )
        return path

    def blank_embeddings(self) -> Tensor:
        """Zeros, since reused memory could hold another peer's right answer."""
        return self.awaited(torch.zeros_like(self.network(self.images), memory_format=torch.contiguous_format))

    def awaited(self, embeddings: Tensor) -> Tensor:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return embeddings
