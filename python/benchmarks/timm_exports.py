"""Exports timm's networks at full size with both of PyTorch's exporters, and compares the engine with ONNX Runtime.

It needs `timm` and `onnxscript`. Weights are seeded at random, and batch norms are fitted to the pictures.
"""

import argparse
import json
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image

from reid_train.images import normalise, resized_pixels, unit_range
from reid_train.variant import InputFormat

NETWORKS = [
    "vit_base_patch16_224",
    "deit_small_patch16_224",
    "vit_base_patch32_clip_quickgelu_224",
    "mobilenetv2_100",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "seresnet50",
]
BOUNDS = {"cpu": 2e-4, "cuda": 1e-2}
FORM = InputFormat(height=224, width=224)


def seeded(name: str, images: torch.Tensor) -> torch.nn.Module:
    torch.manual_seed(0)
    network = timm.create_model(name, **({} if "clip" in name else {"num_classes": 0}))
    for path, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # Small branches keep an untrained network from amplifying every rounding error.
            ends_branch = getattr(network.get_submodule(path.rpartition(".")[0]), "has_skip", "layer" in path)
            is_last = path.endswith("bn3") and ends_branch
            module.momentum, module.eps = 1.0, 1e-3
            torch.nn.init.constant_(module.weight, 0.1 if is_last else 0.5)
            torch.nn.init.constant_(module.bias, 0.0 if is_last else 0.5)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.dim() == 1:
                parameter += 0.02 * torch.randn_like(parameter)
        network(images)
    return network.eval()


def export(network: torch.nn.Module, example: torch.Tensor, path: Path, is_dynamo: bool) -> None:
    batch = (
        {"dynamic_shapes": ({0: "batch"},), "verbose": False} if is_dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example,), path, input_names=["x"], dynamo=is_dynamo, **batch)


def embed(engine: str, path: Path, pictures: list[Path], device: str) -> np.ndarray:
    command = [engine, "embed", "-m", path, "--preset", "torchreid", "--device", device, "--no-verify", *pictures]
    lines = subprocess.check_output([*command, "--batch", str(len(pictures))], text=True).splitlines()
    return np.array([json.loads(line)["embedding"] for line in lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("crops", type=Path, help="a folder of PNG files, of at least eight people")
    parser.add_argument("folder", type=Path, help="where exports are kept from run to run")
    parser.add_argument("--devices", nargs="*", choices=BOUNDS, default=["cpu"])
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    arguments = parser.parse_args()
    files = sorted(arguments.crops.glob("*.png"))
    files = files[:: len(files) // 8]
    images = normalise(unit_range(torch.stack([resized_pixels(Image.open(file), FORM) for file in files])), FORM)
    images, has_failed = images.contiguous(), False
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.networks:
        for exporter in ["torchscript", "dynamo"]:
            if not (path := arguments.folder / f"{name}-{exporter}.onnx").exists():
                export(seeded(name, images), images[:2], path, exporter == "dynamo")
            [rows] = onnxruntime.InferenceSession(path).run(None, {"x": images[:2].numpy()})
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
            apart = np.linalg.norm(rows[0] - rows[1])
            line = f"{name:36} {exporter:12} pictures {apart:.2f} apart"
            for device in arguments.devices:
                distance = np.linalg.norm(embed(arguments.engine, path, files[:2], device) - rows, axis=1).max()
                has_failed |= not distance <= BOUNDS[device] <= apart / 10
                line += f"  {device} {distance:.1e}"
            print(line, flush=True)
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
