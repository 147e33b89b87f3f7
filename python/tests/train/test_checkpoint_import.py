"""`reid-train import`, judged by the graph interpreter. tests/engine/test_import.py puts the engine in its place."""

import json
import os
from copy import deepcopy
from dataclasses import replace
from zipfile import ZipFile

import cv2
import numpy as np
import pytest
import torch
from foreign import (
    BICUBIC,
    BILINEAR,
    CEIL_POOL,
    FAMILIES,
    HALF,
    SMALL_POOL,
    chain,
    closest,
    conv,
    embeddings,
    embeddings_at_camera,
    fast_reid,
    hugging_face_names,
    network_of,
    people,
    settled,
    strong_baseline,
    timm_vit,
    worst,
    write_vit_folder,
)
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from reid_train import cli
from reid_train.checkpoint import load_network, read_metadata
from reid_train.engine import CPU_PARITY_BOUND
from reid_train.errors import InputError
from reid_train.images import normalise, resized_pixels, unit_range
from reid_train.importing.pickled import read_pickled_tensors
from reid_train.network import CfdNetwork
from reid_train.opencv_resize import opencv_resize
from reid_train.reference import embed_files, load_any
from reid_train.starting.initialise import start_backbone_from
from reid_train.starting.unfold import model_structure
from reid_train.starting.vit_pretrained import pretrained_vit
from reid_train.variant import Variant
from reid_train.vit_file import export_vit, load_vit

SMALL = ("--size", "64x32")
LEGACY = {"_use_new_zipfile_serialization": False}


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.delenv("REID_ENGINE", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("reid_train.importing.command.draw_people", lambda *_, **__: [people()[:1]])
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for index, view in enumerate(people()[:3]):
        view.save(folder / f"{index}.png")
    return sorted(folder.iterdir())


def saved(state):
    torch.save(state, "theirs.pth")
    return "theirs.pth"


def imported(source, *flags):
    assert cli.main(["import", source, "-o", "model.safetensors", *flags]) == 0
    return "model.safetensors"


def state_of(family):
    return dict(network_of(family).state_dict())


@pytest.fixture
def refused(refusal, tmp_path):
    def run(source, *flags):
        message = refusal("import", source, "-o", "refused.safetensors", *flags)
        assert not (tmp_path / "refused.safetensors").exists()
        return message

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_recognised_and_computes_what_it_did(family, pictures, capsys):
    _, form, preset, flags = FAMILIES[family]
    model = imported(saved({"state_dict": state_of(family), "epoch": 3}), *SMALL, *flags)
    expected = embeddings(network_of(family), form, pictures)
    assert closest(expected) > 0.02
    assert worst(embed_files(model, pictures), expected) < CPU_PARITY_BOUND
    said = capsys.readouterr().err
    assert f"--preset {preset}\n" in said and f"--resize {form.resize}" in said and "not checked" in said


@pytest.mark.parametrize(
    ("flags", "body"),
    [
        (("--stem", "relu"), {}),
        (("--max-pool", "ceil"), {"relu": False, "pool": CEIL_POOL}),
        (("--max-pool", "2x2"), {"relu": False, "pool": SMALL_POOL}),
        (("--last-stride", "2"), {"relu": False, "last_stride": 2}),
    ],
)
def test_an_option_replaces_what_the_preset_assumes(flags, body, pictures):
    network = settled(lambda: strong_baseline(**body), BILINEAR)
    source, expected = saved(network.state_dict()), embeddings(network, BILINEAR, pictures)
    assert worst(embed_files(imported(source, *SMALL), pictures), expected) > 0.01
    assert worst(embed_files(imported(source, *SMALL, *flags), pictures), expected) < CPU_PARITY_BOUND


@pytest.mark.parametrize("family", ["transreid-jigsaw", "clip"])
def test_each_camera_embedding_is_a_domain(family, pictures, refused):
    source = saved(state_of(family))
    assert load_any(imported(source, *SMALL)).domain_names == ["c1", "c2", "c3"]
    model = imported(source, *SMALL, "--cameras", "gate,hall,yard")
    expected = embeddings_at_camera(family, 1, pictures)
    assert worst(embed_files(model, pictures, "hall"), expected) < CPU_PARITY_BOUND
    assert worst(embed_files(model, pictures, "yard"), expected) > 0.01
    assert worst(embed_files(imported(source, *SMALL, "--camera-scale", "2"), pictures, "c2"), expected) > 0.01
    for names in ("gate,hall", "gate,hall,gate", "gate,,yard"):
        assert "3 camera embeddings" in refused(source, *SMALL, "--cameras", names)


def test_a_jigsaw_that_cannot_be_dealt_is_refused(refused):
    source = saved(state_of("transreid-jigsaw"))
    assert "8 patches cannot" in refused(source, *SMALL, "--jigsaw-groups", "5")
    assert "shifted by 9" in refused(source, *SMALL, "--jigsaw-shift", "9")
    assert "does not apply" in refused(saved(state_of("transreid")), *SMALL, "--jigsaw-shift", "8")


@pytest.mark.parametrize("family", ["transreid-after", "fast-reid-vit"])
def test_a_plain_vit_is_written_as_training_writes_it(family, tmp_path):
    """Otherwise SANER would change the fingerprint of the model that it starts from."""
    model = tmp_path / imported(saved(state_of(family)), *SMALL, *FAMILIES[family].flags)
    export_vit(load_vit(model), again := tmp_path / "again.safetensors", "fp32")
    assert read_metadata(again) == read_metadata(model) and read_metadata(model)["format_version"] == "1"


@pytest.mark.parametrize("family", ["transreid-small", "transreid-jigsaw", "clip-after", "fast-reid-vit-reduced"])
def test_training_does_not_take_other_vits_for_plain_ones(family, tmp_path):
    with pytest.raises(InputError, match="of that plain form"):
        load_vit(tmp_path / imported(saved(state_of(family)), *SMALL))


def test_names_that_two_projects_share_are_noted_until_one_is_chosen(capsys):
    source = saved(state_of("transreid-resnet"))
    imported(source, *SMALL)
    assert "cannot tell the two apart; for its files, give --preset transreid-resnet" in capsys.readouterr().err
    for choice in (("--preset", "strong-baseline"), ("--preset", "transreid-resnet"), ("--max-pool", "2x2")):
        imported(source, *SMALL, *choice)
        assert "cannot tell" not in capsys.readouterr().err


def test_the_feature_before_the_neck_and_a_network_without_one(pictures):
    expected = embeddings(network_of("strong")[:2], BILINEAR, pictures)
    model = imported(saved(state_of("strong")), *SMALL, "--feature", "before-neck")
    assert worst(embed_files(model, pictures), expected) < CPU_PARITY_BOUND
    neckless = network_of("strong")[:2].state_dict() | {"classifier.bias": torch.zeros(5)}
    assert worst(embed_files(imported(saved(neckless), *SMALL), pictures), expected) < CPU_PARITY_BOUND


def test_older_fast_reid_files(pictures):
    form = replace(BICUBIC, mean=(0.4, 0.5, 0.6), std=(0.3, 0.2, 0.25))
    pixel = {f"pixel_{name}": 255 * torch.tensor(getattr(form, name)).view(1, 3, 1, 1) for name in ("mean", "std")}
    state = state_of("bot") | pixel
    stray = state | {"heads.bnneck.num_batches_tracked": torch.tensor(0)}
    for old in (stray, {f"module.{name.replace('bottleneck.0', 'bnneck')}": value for name, value in state.items()}):
        model = imported(saved({"model": old}), *SMALL)
        assert worst(embed_files(model, pictures), embeddings(network_of("bot"), form, pictures)) < CPU_PARITY_BOUND


def test_sizes_come_from_the_preset_or_the_position_embeddings():
    assert load_any(imported(saved(state_of("sbs-ibn")))).form.height == 384
    for patches, height, stride in ((128, 256, 16), (210, 256, 12), (310, 384, 12), (16, 64, 16)):
        network = load_any(imported(saved(timm_vit(patches=patches).state_dict())))
        assert (network.form.height, network.shape.stride) == (height, stride)


def test_a_square_grid_is_resized_but_a_reid_models_is_not(refused, capsys):
    network = timm_vit(patches=16)
    positions = load_any(imported(saved(network.state_dict()), *SMALL)).positions
    assert "4x4 position grid was resized" in capsys.readouterr().err
    assert torch.allclose(positions[1:], network.pos_embed[0, 1:].view(8, 2, -1).mean(1), atol=1e-6)
    message = refused(saved(chain(base=timm_vit(patches=210)).state_dict()), "--size", "384x128")
    assert all(part in message for part in ("base.pos_embed", "211, 128]", "193, 128]", "--size 256x128 --stride 12"))


def resized_grid(network, rows, columns, method):
    """By other libraries: OpenCV's filters are PyTorch's plain ones, and Pillow's are its antialiased ones."""

    def resized(plane):
        if method == "bicubic-antialiased":
            return np.array(Image.fromarray(plane).resize((columns, rows), Image.Resampling.BICUBIC))
        return cv2.resize(
            plane, (columns, rows), interpolation=cv2.INTER_CUBIC if method == "bicubic" else cv2.INTER_LINEAR
        )

    stored = network.pos_embed.detach()[0]
    planes = np.stack([resized(plane) for plane in stored[1:].T.reshape(-1, 4, 4).contiguous().numpy()])
    return torch.cat([stored[:1], torch.from_numpy(planes).flatten(1).T])


# The second grid has as many patches as the stored one.
@pytest.mark.parametrize(("rows", "columns"), [(6, 3), (8, 2)])
def test_dinov2s_grid_is_resized_bicubically_for_import_and_for_training(rows, columns, tmp_path):
    network, form = write_vit_folder(tmp_path / "dinov2", "dinov2"), replace(HALF, height=16 * rows, width=16 * columns)
    expected = resized_grid(network, rows, columns, "bicubic")
    for ours in (load_any(imported("dinov2", "--size", f"{form.height}x{form.width}")), pretrained_vit("dinov2", form)):
        assert torch.allclose(ours.positions, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "flags", "method"),
    [
        ("vit_small_patch16_224", (), "bilinear"),
        ("vit_small_patch16_224", ("--position-resize", "bicubic"), "bicubic"),
        ("vit_small_patch16_224", ("--position-resize", "bicubic-antialiased"), "bicubic-antialiased"),
        ("vit_small_patch14_dinov2", (), "bicubic-antialiased"),
    ],
)
def test_a_timm_grid_is_resized_as_timm_does_or_the_note_says_how(architecture, flags, method, tmp_path, capsys):
    network = timm_vit(patches=16)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture}))
    positions = load_any(imported(saved(network.state_dict()), "--size", "96x48", *flags)).positions
    assert torch.allclose(positions, resized_grid(network, 6, 3, method), atol=1e-5)
    advised = "its own code needs --position-resize bicubic-antialiased" in capsys.readouterr().err
    assert advised == (method == "bilinear")


@pytest.fixture
def hub_folder(tmp_path):
    """A Hugging Face ViT with unusual settings, its network and its input."""
    form = replace(HALF, mean=(0.4, 0.5, 0.6), resize="pillow-bicubic")
    network = settled(lambda: timm_vit(epsilon=1e-2), form)
    (folder := tmp_path / "base").mkdir()
    save_file(hugging_face_names(network.state_dict()), folder / "model.safetensors")
    config = {"num_attention_heads": 2, "layer_norm_eps": 1e-2, "image_size": [64, 32], "hidden_act": "gelu"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": form.mean, "resample": 3}))
    return folder, network, form


def test_hugging_face_folders_in_both_spellings(hub_folder, pictures, refused):
    folder, network, form = hub_folder
    expected = embeddings(network, form, pictures)
    assert worst(embed_files(imported("base"), pictures), expected) < CPU_PARITY_BOUND
    save_file(hugging_face_names(network.state_dict(), in_memory=True), folder / "model.safetensors")
    assert worst(embed_files(imported("base"), pictures), expected) < CPU_PARITY_BOUND
    for config, cause in [
        ('{"num_attention_heads": 3}', "does not make 3 heads"),
        ('{"hidden_act": "quick_gelu"}', "quick_gelu"),
        ('{"image_size": [1, 2, 3]}', "malformed"),
        ("{", "not JSON"),
    ]:
        (folder / "config.json").write_text(config)
        assert "config.json" in (message := refused("base")) and cause in message


def write_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    named = {f"base_model.model.{name}": value for name, value in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"lora_alpha": 8, "base_model_name_or_path": "base"} | config)
    )


@pytest.mark.parametrize(("rslora", "divisor"), [(False, 4), (True, 2)])
@torch.no_grad()
def test_a_lora_adapter_is_merged(rslora, divisor, hub_folder, pictures, tmp_path):
    _, base, form = hub_folder
    network, tensors = deepcopy(base), {"classifier.bias": torch.zeros(5)}
    for module, weight, alpha in [
        ("vit.layers.0.attention.v_proj", network.blocks[0].attn.qkv.weight[256:], 8),
        ("vit.encoder.layer.1.intermediate.dense", network.blocks[1].mlp.fc1.weight, 3),
    ]:
        down, up = 0.1 * torch.randn(4, 128), 0.1 * torch.randn(len(weight), 4)
        weight += alpha / divisor * up @ down
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    tensors["vit.layernorm.bias"] = network.norm.bias.add_(0.1)
    tensors["vit.layers.0.attention.v_proj.base_layer.bias"] = network.blocks[0].attn.qkv.bias[256:].add_(0.1).clone()
    write_adapter(tmp_path / "lora", tensors, use_rslora=rslora, alpha_pattern={"intermediate.dense": 3})
    expected = embeddings(network, form, pictures)
    assert worst(embeddings(base, form, pictures), expected) > 0.05
    assert worst(embed_files(imported("lora"), pictures), expected) < CPU_PARITY_BOUND


@pytest.mark.parametrize(
    ("patterns", "alphas"),
    [
        ({r"^vit\.layers\.0\.mlp\.fc1": 24}, (24, 8)),
        ({r"^vit\.layers\.1\..*": 24, "fc1": 2}, (2, 24)),
        ({"^layers.0.mlp.fc1": 24, "^fc1": 24, "c1": 24, "mlp": 24}, (8, 8)),
        ({"base_model.model.vit.layers.0.mlp.fc1": 24}, (8, 8)),
    ],
)
@torch.no_grad()
def test_patterns_match_the_models_own_names_for_its_layers(patterns, alphas, hub_folder, pictures, tmp_path):
    _, base, form = hub_folder
    network, tensors = deepcopy(base), {}
    for index, (rank, alpha) in enumerate(zip((2, 4), alphas, strict=True)):
        down, up = 0.1 * torch.randn(rank, 128), 0.1 * torch.randn(96, rank)
        network.blocks[index].mlp.fc1.weight += alpha / rank * up @ down
        module = f"vit.layers.{index}.mlp.fc1"
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    write_adapter(tmp_path / "lora", tensors, r=4, rank_pattern={r"^vit\.layers\.0\..*": 2}, alpha_pattern=patterns)
    assert worst(embed_files(imported("lora"), pictures), embeddings(network, form, pictures)) < CPU_PARITY_BOUND


def test_adapters_that_cannot_be_merged(hub_folder, tmp_path, refused):
    module = "vit.layers.0.mlp.fc1"
    pair = {f"{module}.lora_A.weight": torch.ones(2, 128), f"{module}.lora_B.weight": torch.ones(96, 2)}
    for tensors, config, cause in [
        (pair, {"use_dora": True}, "use_dora"),
        (pair, {"init_lora_weights": "pissa"}, "pissa"),
        (pair, {"base_model_name_or_path": "/elsewhere/base"}, "--base"),
        (dict(list(pair.items())[:1]), {}, "lora_B.weight is missing"),
        (
            {name.replace(".0.", ".7."): value for name, value in pair.items()},
            {},
            "7.mlp.fc1.lora_A.weight is not used",
        ),
    ]:
        write_adapter(tmp_path / "lora", tensors, **config)
        assert cause in refused("lora")
    write_adapter(tmp_path / "lora", pair)
    assert "for ViTs" in refused("lora", "--base", saved(state_of("bot")))
    (tmp_path / "lora/adapter_config.json").unlink()
    assert "--lora-alpha" in refused("lora", "--base", "base")


@pytest.mark.parametrize(
    ("family", "name", "value", "cause"),
    [
        ("bot", "backbone.layer2.1.bn2.running_mean", None, "is missing"),
        ("bot", "backbone.layer3.0.downsample.0.weight", None, "is missing"),
        ("bot", "backbone.layer2.0.conv2.weight", torch.ones(16, 8, 3, 3), "[16, 8, 3, 3], expected [any, 16, 3, 3]"),
        ("bot", "backbone.layer2.0.conv1.weight", torch.ones(8, 32, 1, 1), "expected [8]"),
        ("bot", "backbone.layer2.0.conv1.bias", torch.ones(16), "is not used"),
        ("bot", "backbone.conv1.weight", torch.ones(8, 3, 7, 7, dtype=torch.int8), "quantised"),
        ("agw", "backbone.NL_2.0.g.bias", torch.tensor([torch.nan]), "not finite"),
        ("sbs-ibn", "heads.pool_layer.p", torch.zeros(1), "positive"),
        ("strong", "bottleneck.running_var", -torch.ones(256), "negative variance"),
        ("osnet", "conv3.1.gate.fc2.bias", None, "is missing"),
        ("transreid", "base.blocks.1.attn.proj.weight", torch.ones(128), "expected [128, 128]"),
        ("transreid", "base.blocks.1.attn.q_norm.weight", torch.ones(64), "is not used"),
    ],
)
def test_a_bad_tensor_is_named(family, name, value, cause, refused):
    state = {key: tensor for key, tensor in (state_of(family) | {name: value}).items() if tensor is not None}
    message = refused(saved(state), *SMALL)
    assert "theirs.pth" in message and name in message and cause in message


def test_what_the_engine_does_not_run_is_refused_by_name(refused):
    signs = {
        "image_encoder.attnpool.k_proj.bias": "CLIP-ReID's ResNet",
        "dist_token": "distillation token",
        "dinov2.embeddings.register_tokens": "register tokens",
        "fc_norm.weight": "average-pooled",
        "backbone.layer1.0.conv2.fc1.weight": "ResNeSt",
        "b1_head.bottleneck.0.weight": "MGN",
        "backbone.conv1.conv.weight": "OSNet backbone",
    }
    for name, variant in signs.items():
        assert variant in refused(saved(state_of("transreid") | {name: torch.ones(1)}), "--preset", "transreid")
    for family, name, value, cause in [
        ("transreid", "base.patch_embed.proj.weight", torch.ones(96, 3, 16, 16), "does not divide into heads of 64"),
        ("bot", "backbone.conv1.weight", torch.ones(12, 3, 7, 7), "12 outputs, not a multiple of 8"),
        ("bot", "backbone.bn1.bias", torch.full((8,), 3e38), "gives values that are not finite"),
        ("bot", "pixel_std", torch.zeros(1, 3, 1, 1), "deviations must be positive"),
    ]:
        assert cause in refused(saved(state_of(family) | {name: value}), *SMALL)
    assert "none of the families" in refused(saved({"features.0.weight": torch.ones(1)}))
    assert "reid-train export" in refused(saved(CfdNetwork(Variant("cfd-r18", 8)).state_dict()))


def test_bad_files_and_options(tmp_path, refused, refusal):
    for options in ({}, LEGACY):
        torch.save(state_of("bot"), whole := tmp_path / "whole.pth", **options)
        for content in (b"", b"<html>", whole.read_bytes()[:-100]):
            (tmp_path / "cut.pth").write_bytes(content)
            assert "cut.pth: damaged" in refused("cut.pth")
    assert "no such file" in refused("absent.pth")
    assert "no state dict" in refused(saved([1, 2]))
    assert "--stride 12 does not apply" in refused("whole.pth", *SMALL, "--stride", "12")
    assert "--size" in refused("whole.pth", "--size", "8x8")
    assert "already" in refused(imported("whole.pth", *SMALL))
    assert "it is an input" in refusal("import", "model.safetensors", "-o", "model.safetensors")


def test_sources_of_another_kind_are_told_where_to_go(hub_folder, tmp_path, refused, refusal):
    (tmp_path / "empty").mkdir()
    (tmp_path / "network.onnx").touch()
    with ZipFile("script.pt", "w") as archive:
        archive.writestr("script/constants.pkl", b"")
    assert "holds none of" in refused("empty")
    assert "reid-engine convert" in refused("network.onnx")
    assert "a TorchScript archive" in refused("script.pt")
    assert "not a PEFT adapter" in refused("base", "--base", "base")
    assert "ends in .safetensors" in refusal("import", "base", "-o", "model.pth")
    (tmp_path / "base/config.json").write_text("[]")
    assert "expected a JSON object" in refused("base")


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.mark.parametrize("options", [{}, LEGACY, {"pickle_protocol": 4}])
def test_no_code_in_a_checkpoint_runs(options, tmp_path):
    module = nn.DataParallel(chain(base=chain(conv1=conv(3, 8), bn1=nn.BatchNorm2d(8)), fc=nn.Linear(4, 6)))
    module.module.fc.weight = nn.Parameter(torch.randn(9, 9).half()[1:7, 2:6].T)
    module.payload, expected = Marker(), module.state_dict()
    for content in (module, {"model": module}, {"state_dict": expected, "rank1": np.float32(1), "extra": Marker()}):
        torch.save(content, path := tmp_path / "hostile.pth", **options)
        tensors = read_pickled_tensors(path)
        assert tensors.keys() == expected.keys() and all(torch.equal(tensors[key], expected[key]) for key in tensors)
        assert not (tmp_path / "marker").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "marker").exists()  # so the check above can fail


@pytest.mark.parametrize(
    ("build", "form", "preset"),
    [
        (lambda: fast_reid(ibn="a", bottleneck=False, depths=(2, 2, 2, 2)), BICUBIC, "fast-reid-bot"),
        (lambda: strong_baseline(relu=False, depths=(3, 4, 6, 3)), BILINEAR, "strong-baseline"),
        (lambda: strong_baseline(relu=False, pool=SMALL_POOL, depths=(3, 4, 6, 3)), BILINEAR, "transreid-resnet"),
    ],
)
@torch.no_grad()
def test_an_imported_backbone_computes_the_same_in_training_mode(build, form, preset, tmp_path):
    theirs = settled(build, form)
    model = tmp_path / imported(saved(theirs.state_dict()), *SMALL, "--preset", preset)
    images = normalise(unit_range(torch.stack([resized_pixels(view, form) for view in people()])), form)
    fields, found = model_structure(model)
    start_backbone_from(network := CfdNetwork(Variant(**fields)), model, images)
    expected, backbone = theirs[0](images), network.backbone
    assert found == form
    for training in (False, True):
        computed = nn.Sequential(*backbone.stages())(backbone.train(training).stem(images))
        assert (computed - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("max_pool", ["ceil", "2x2"])
def test_cfd_starts_from_an_imported_resnet(max_pool, drawn_sets, tmp_path, pictures, refusal, capsys):
    network = settled(lambda: fast_reid(ibn="a", inner=1, bottleneck=False, depths=(2, 2, 2, 2)), BICUBIC)
    model = imported(saved(network.state_dict()), *SMALL, "--stem", "linear", "--max-pool", max_pool)
    command = ["cfd", str(drawn_sets[0]), "--backbone", model, "--steps", "2", "--people", "2", "--device", "cpu"]
    assert cli.main([*command, "-o", "run"]) == 0
    assert "2 non-local blocks are left out" in capsys.readouterr().err
    trained, _ = load_network(tmp_path / "run/weights.safetensors")
    assert trained.variant == Variant("cfd-r18", 8, 1, stem="linear", max_pool=max_pool, ibn=True)
    assert cli.main(["export", "run/weights.safetensors", "--precision", "fp32", "-o", "again.safetensors"]) == 0
    assert worst(embed_files("again.safetensors", pictures), embeddings(trained, BICUBIC, pictures)) < CPU_PARITY_BOUND
    assert "--arch cfd-r18" in refusal(*command, "-o", "other", "--arch", "cfd-r50")
    imported(saved(state_of("osnet")), *SMALL)
    assert "this is osnet" in refusal(*command, "-o", "other")
    imported(saved(fast_reid(se="linear", bottleneck=False, depths=(2, 2, 2, 2)).state_dict()), *SMALL)
    assert "this is se-resnet18" in refusal(*command, "-o", "other")


def test_opencv_filters_are_plain_interpolation_within_a_level():
    pixels = np.random.default_rng(0).integers(0, 256, (23, 9, 3), np.uint8)
    for mode in ("bilinear", "bicubic"):
        plain = nn.functional.interpolate(255 * unit_range(torch.from_numpy(pixels)[None]), (10, 16), mode=mode)
        ours = opencv_resize(pixels, 10, 16, mode == "bicubic")
        assert np.abs(ours - plain[0].permute(1, 2, 0).clamp(0, 255).numpy()).max() < 1
