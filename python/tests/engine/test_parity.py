"""The engine against fp32 PyTorch, as the distance between unit embeddings."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from reid_train import cli
from reid_train.figures import draw_people
from reid_train.images import normalise, read_pixels, unit_range
from reid_train.reference import embed_files, load_exported
from reid_train.untrained import untrained_network
from reid_train.variant import InputFormat, Variant
from reid_train.vit import VIT_INPUT, Vit, VitShape
from reid_train.vit_file import export_vit

CPU_BOUND, CUDA_BOUND = 2e-4, 1e-2
SMALL_INPUT = replace(VIT_INPUT, height=64, width=32)
VARIANTS = [
    "",
    "--arch cfd-r50",
    "--stages none",
    "--stages 2,4 --splits 1",
    "--csbn bn --cin in",
    "--csbn in --cin bn",
    "--csbn none --cin none",
    "--mask sc",
    "--mask sc --splits 1",
    "--size 50x27 --resize pillow-bicubic",
]


def distances(a, b):
    return np.linalg.norm(a - b, axis=-1)


def assert_parity(tool, model, files, device, domain=None):
    expected = embed_files(model, files, domain)
    bound = CPU_BOUND
    if device == "cuda":
        # Untrained networks amplify rounding, so their bound follows what fp16 does to PyTorch itself.
        rounded = embed_files(model, files, domain, round_to_fp16=True)
        bound = max(CUDA_BOUND, 3 * distances(rounded, expected).max())
    found = tool.embed(model, *files, *(["--domain", domain] if domain else []), device=device)
    apart = distances(expected[:, None], expected)[np.triu_indices(len(files), 1)].min()
    error = distances(found, expected).max()
    print(f"{device}, {len(files)} images: {error:.1e} from PyTorch, bound {bound:.1e}, nearest pair {apart:.2f}")
    assert apart >= 10 * bound, "the images are too alike to test anything"
    assert error <= bound


def test_full_size_resnet_50(tool, export, figures, device):
    """On the crops under REID_TEST_CROPS if that is set, and otherwise on drawn figures."""
    files = sorted(Path(os.environ["REID_TEST_CROPS"]).rglob("*.png")) if "REID_TEST_CROPS" in os.environ else figures
    model = export("--arch", "cfd-r50", "--width", "64", "--size", "384x128")
    assert_parity(tool, model, files if device == "cpu" else [files[0], files[-1]], device)


@pytest.mark.parametrize("name", ["AVX-512", "AVX2", "NEON", "portable"])
def test_each_instruction_set_keeps_the_bound_and_its_bits(tool, export, figures, tmp_path, monkeypatch, name):
    monkeypatch.setenv("REID_CPU_PATH", name.lower().replace("-", ""))
    model = export("--arch", "cfd-r50", "--width", "24", "--size", "192x64")
    flags = ["-m", model, "--device", "cpu"]
    doctor = subprocess.run([tool.path, "doctor", "--device", "cpu"], capture_output=True, text=True, check=False)
    if doctor.returncode and name != "portable":
        assert "this processor runs only" in tool.run("embed", figures[0], *flags, status=2).stderr
        pytest.skip(f"this processor lacks {name}")
    assert tool.json("doctor", "--device", "cpu")["system"]["cpu_instructions"] == name
    assert name in tool.run("bench", *flags, "--batch", 1, "--seconds", 0.01).stdout
    vit = tmp_path / "vit.safetensors"
    export_vit(Vit(VitShape(width=128, depth=2, hidden=200, patch=8, stride=8), SMALL_INPUT), vit)
    for path in (model, vit):
        found = tool.embed(path, *figures, "--threads", 1)
        assert distances(found, embed_files(path, figures)).max() <= CPU_BOUND
        assert np.array_equal(found, tool.embed(path, *figures, "--threads", 3, "--batch", 1))


@pytest.mark.parametrize("flags", VARIANTS)
def test_variant(tool, export, figures, device, flags):
    assert_parity(tool, export(*flags.split()), figures[:3], device)


def test_a_named_domain(tool, model, figures, device):
    assert_parity(tool, model, figures[:3], device, domain="domain1")
    assert distances(embed_files(model, figures[:3], "domain1"), embed_files(model, figures[:3])).min() > 0.05


def test_a_checkpoint_gives_what_the_unfolded_network_gives(tool, figures, tmp_path):
    form = InputFormat(height=64, width=32)
    network = untrained_network(Variant(arch="cfd-r50", width=8), form, backbone=None, seed=3)
    save_file({name: value.contiguous() for name, value in network.state_dict().items()}, tmp_path / "in.safetensors")
    flags = ["--size", "64x32", "--precision", "fp32", "-o", str(tmp_path / "out.safetensors")]
    assert cli.main(["export", str(tmp_path / "in.safetensors"), *flags]) == 0
    with torch.no_grad():
        expected = network(normalise(unit_range(torch.stack([read_pixels(file, form) for file in figures])), form))
    assert distances(tool.embed(tmp_path / "out.safetensors", *figures), expected.numpy()).max() <= CPU_BOUND


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_resizing_is_pillows_bit_for_bit(tool, export, device, tmp_path, name):
    """A picture and Pillow's resize of it give the same bits, which one changed level does not."""
    random = np.random.default_rng(0)
    sizes = [(1, 1), (7, 19), (32, 100), (45, 64), (33, 63), (90, 11), (201, 517), (3, 700)]
    for index, (width, height) in enumerate(sizes):
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        image.save(tmp_path / f"a{index}.png")
        resized = image.resize((32, 64), Image.Resampling[name.upper()])
        resized.save(tmp_path / f"b{index}.png")
    resized.putpixel((9, 9), tuple(level ^ 1 for level in resized.getpixel((9, 9))))
    resized.save(tmp_path / "c.png")
    rows = tool.embed(export("--resize", f"pillow-{name}"), tmp_path, device=device)
    assert np.array_equal(rows[: len(sizes)], rows[len(sizes) : -1])
    assert not np.array_equal(rows[-2], rows[-1])


def test_adapt_measures_what_pytorch_measures(tool, model, device, tmp_path):
    (tmp_path / "camera").mkdir()
    for index, [view] in enumerate(draw_people(16, 1, seed=9)):
        view.save(tmp_path / "camera" / f"{index:02}.png")
    files, adapted = sorted((tmp_path / "camera").iterdir()), tmp_path / "adapted.safetensors"
    tool.run("adapt", tmp_path / "camera", "-m", model, "--device", device, "--name", "gate", "-o", adapted)

    network, checked = load_exported(adapted), []

    def check(csbn, inputs):
        centred = inputs[0] + csbn.centre[:, None, None] * inputs[0].mean((2, 3), keepdim=True)
        row, tolerance = csbn.rows()[-1], 1e-4 if device == "cpu" else 2e-2
        torch.testing.assert_close(row.running_mean, centred.mean((0, 2, 3)), rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(
            row.running_var, centred.var((0, 2, 3), correction=0), rtol=tolerance, atol=tolerance
        )
        checked.append(csbn)

    for name, module in network.named_modules():
        if name.endswith(".csbn"):
            module.register_forward_pre_hook(check)
    pixels = torch.stack([read_pixels(file, network.form) for file in files])
    network(normalise(unit_range(pixels), network.form), network.counts_for("gate", len(files)))
    assert len(checked) == 4
    assert_parity(tool, adapted, files[:3], device, domain="gate")


def test_the_starter_model_needs_no_flag_and_tells_the_examples_apart(tool, device):
    root = Path(__file__).parents[3]
    files = sorted((root / "examples/crops").iterdir())[: 12 if device == "cpu" else 6]
    result = tool.run("embed", *files, "--device", device)
    assert result.stderr.count("\n") == 1 and "starter model" in result.stderr and "research-only" in result.stderr
    found = np.array([json.loads(line)["embedding"] for line in result.stdout.splitlines()])
    error = distances(found, embed_files(root / "weights/starter.safetensors", files)).max()
    print(f"{device}, starter model: {error:.1e} from PyTorch")
    assert error <= (CPU_BOUND if device == "cpu" else CUDA_BOUND)
    # Each person has three pictures in a row.
    nearest = (found @ found.T - 2 * np.eye(len(files))).argmax(1)
    assert (nearest // 3 == np.arange(len(files)) // 3).all()
