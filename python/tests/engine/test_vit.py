"""Transformers with adapters, against the literal PyTorch network."""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from reid_train.images import normalise, read_pixels, unit_range
from reid_train.vit import VIT_INPUT, Vit, VitShape
from reid_train.vit_file import export_vit, load_vit
from reid_train.vit_pretrained import pretrained_vit

BOUNDS = {"cpu": 2e-4, "cuda": 1e-2}
NARROW = VitShape(width=128, depth=3, hidden=200, patch=8, stride=8)
SMALL_INPUT = replace(VIT_INPUT, height=64, width=32)


def export_with_adapters(network, path, first_block=0, ranks=(4, 8), strength=0.02):
    network.add_adapters(first_block, *ranks, alpha=32, shared=False)
    for name, parameter in network.named_parameters():
        if name.endswith(".up"):
            parameter.data.normal_(std=strength)
    export_vit(network, path)
    return path


@cache
def pytorchs(model, files):
    network = load_vit(model)
    images = normalise(unit_range(torch.stack([read_pixels(file, network.form) for file in files])), network.form)
    with torch.no_grad():
        return {adapter: network(images, adapter).numpy() for adapter in (None, "retain", "forget")}


def assert_routed_parity(tool, model, files, device, folder):
    """The first picture is enrolled as trained and the second as added later. The others are retained."""
    expected, bound, policy = pytorchs(model, tuple(files)), BOUNDS[device], folder / "policy"
    # Halfway between a picture's own cosine and the nearest other's, which leaves rounding a wide margin.
    nearest = np.triu(expected[None] @ expected[None].T, 1).max()
    for name, file, flags in [("trained", files[0], ["--trained"]), ("later", files[1], [])]:
        tool.run(
            "forget",
            "add",
            policy,
            name,
            file,
            "-m",
            model,
            "--device",
            "cpu",
            "--threshold",
            (1 + nearest) / 2,
            *flags,
        )
    records = tool.records(model, *files, "--forget", policy, device=device)
    assert records.pop(1) == {"source": str(files[1]), "suppressed": True}
    assert all(list(record) == ["source", "embedding"] for record in records)

    wanted = np.vstack([expected["forget"][:1], expected["retain"][2:]])
    error = np.linalg.norm(np.array([record["embedding"] for record in records]) - wanted, axis=1).max()
    everything = np.vstack(list(expected.values()))
    apart = np.linalg.norm(everything[:, None] - everything, axis=2)[np.triu_indices(len(everything), 1)].min()
    print(f"{device}: {error:.1e} from PyTorch; pictures and adapters at least {apart:.2f} apart")
    assert apart >= 10 * bound and error <= bound


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (NARROW, {}),
        (replace(NARROW, patch=14, stride=5), {"first_block": 2, "ranks": (16, 9), "strength": 0.1}),
        (replace(NARROW, width=64, depth=1, patch=3, stride=2, epsilon=1e-12), {"strength": 0.1}),
    ],
)
def test_narrow_vits_with_mixed_routes(tool, figures, device, tmp_path, shape, options):
    torch.manual_seed(0)
    model = export_with_adapters(Vit(shape, SMALL_INPUT), tmp_path / "model.safetensors", **options)
    assert_routed_parity(tool, model, figures[:4], device, tmp_path)


@pytest.fixture(scope="module")
def vit_b(tmp_path_factory):
    """From the weights that REID_TEST_VIT names, and otherwise from random ones."""
    torch.manual_seed(0)
    source = os.environ.get("REID_TEST_VIT")
    network = pretrained_vit(source, VIT_INPUT) if source else Vit(VitShape(), VIT_INPUT)
    return export_with_adapters(network, tmp_path_factory.mktemp("vit") / "model.safetensors", strength=0.015)


def test_full_size_vit_b_with_mixed_routes(tool, vit_b, figures, device, tmp_path):
    assert_routed_parity(tool, vit_b, figures[:3], device, tmp_path)


def test_positions_for_another_input_size_are_explained(tool, tmp_path):
    network = Vit(NARROW, SMALL_INPUT)
    network.form = replace(SMALL_INPUT, height=128)
    export_vit(network, tmp_path / "model.safetensors")
    message = tool.run("info", tmp_path / "model.safetensors", status=2).stderr
    assert (
        '"positions" has shape [33, 128], for 32 patches, but a 128x32 input gives 16x4 and needs [65, 128]' in message
    )
