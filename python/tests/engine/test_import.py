"""Imported checkpoints on the engine, against the networks that they came from."""

import pytest
import torch
from foreign import FAMILIES, closest, embeddings, embeddings_at_camera, network_of, worst
from safetensors.torch import load_file

from reid_train import cli
from reid_train.engine import CPU_PARITY_BOUND, CUDA_PARITY_BOUND
from reid_train.export import GraphWriter
from reid_train.figures import draw_market_layout
from reid_train.reference import embed_files


@pytest.fixture
def run_import(tool, figures, tmp_path):
    def run(family, *flags, status=0):
        torch.save(network_of(family).state_dict(), source := tmp_path / "theirs.pth")
        model = tmp_path / "model.safetensors"
        options = ["--size", "64x32", *FAMILIES[family].flags, *flags, "--engine", tool.path, "--images", *figures[:2]]
        assert cli.main(["import", *map(str, [source, "-o", model, *options])]) == status
        return model

    return run


@pytest.mark.parametrize(
    "family",
    ["agw", "sbs-ibn", "strong", "transreid-resnet", "osnet-ibn", "osnet-ain", "transreid-after", "strong-senet-deep"],
)
def test_the_engine_computes_what_the_checkpoint_did(family, device, run_import, tool, figures, capsys):
    model, pictures = run_import(family), figures[:2]
    assert "the engine agrees with PyTorch" in capsys.readouterr().err
    expected, bound = embeddings(network_of(family), FAMILIES[family].form, pictures), CPU_PARITY_BOUND
    if device == "cuda":
        bound = max(CUDA_PARITY_BOUND, 3 * worst(embed_files(model, pictures, round_to_fp16=True), expected))
    assert closest(expected) > 10 * bound
    assert worst(tool.embed(model, *pictures, device=device), expected) < bound


@pytest.mark.parametrize("family", ["transreid-jigsaw", "clip"])
def test_the_engine_takes_a_camera_as_a_domain(family, device, run_import, tool, figures):
    model, pictures = run_import(family), figures[:2]
    expected, other = (embeddings_at_camera(family, camera, pictures) for camera in (1, 2))
    bound = CUDA_PARITY_BOUND if device == "cuda" else CPU_PARITY_BOUND
    assert min(closest(expected), worst(other, expected)) > 10 * bound
    assert worst(tool.embed(model, "--domain", "c2", *pictures, device=device), expected) < bound


@pytest.mark.parametrize(
    ("family", "tensor", "layer"),
    [
        ("strong", "conv1.weight", "conv1 (conv)"),
        ("strong", "layer3.0.conv1.weight", "layer3.0.conv1 (conv)"),
        ("strong", "layer3.0.downsample.weight", "layer3.0.downsample (conv)"),
        ("strong", "neck.bias", "embedding (embedding)"),
        ("agw", "NL_3.0.W.weight", "NL_3.0.W (conv)"),
        ("osnet", "conv3.0.conv2b.1.conv2.weight", "conv3.0.conv2b.1.conv2 (conv)"),
        ("transreid", "positions", "tokens (tokens)"),
        ("transreid", "blocks.1.proj.weight", "blocks.1.proj (linear)"),
        ("transreid-jigsaw", "local.qkv.weight", "local.qkv (linear)"),
        ("clip", "projection.weight", "projection (linear)"),
    ],
)
def test_a_mismatch_names_the_first_layer_that_differs(family, tensor, layer, run_import, monkeypatch, capsys):
    def store_one_wrongly(writer, name, value, *rest):
        return store(writer, name, value.flip(0) if name == tensor else value, *rest)

    store = GraphWriter.tensor
    monkeypatch.setattr(GraphWriter, "tensor", store_one_wrongly)
    run_import(family, status=1)
    assert f"the first layer that differs is {layer}" in capsys.readouterr().err


def test_fp16_halves_the_file(run_import):
    assert run_import("strong", "--precision", "fp16").stat().st_size < 0.6 * run_import("strong").stat().st_size


def test_saner_starts_from_an_imported_vit_and_leaves_it_as_it_was(run_import, tool, tmp_path):
    base = run_import("transreid-after")
    draw_market_layout(tmp_path / "set", people=3, images_each=3, seed=0)
    for path in (tmp_path / "set/bounding_box_test").iterdir():
        (folder := tmp_path / "forget" / path.name[:4]).mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    flags = ["--retain", tmp_path / "set", "--forget", tmp_path / "forget", "--steps", 2, "--min-recall", 0]
    flags += ["--device", "cpu", "--engine", tool.path, "-o", tmp_path / "run"]
    assert cli.main(["saner", *map(str, [base, *flags])]) == 0
    trained = load_file(tmp_path / "run/model.safetensors")
    assert all(torch.equal(value, trained[name]) for name, value in load_file(base).items())
    assert trained["blocks.0.fc1.adapters.forget.up"].any() and (tmp_path / "run/policy.safetensors").exists()
