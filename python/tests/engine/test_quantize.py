"""`quantize`, and the commands that take its model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from stand_ins import ROOT

from reid_train.figures import draw_market_layout, draw_people
from reid_train.vit import VIT_INPUT, Vit, VitShape
from reid_train.vit_file import export_vit

STARTER = ROOT / "weights/starter.safetensors"
CPU = ("--device", "cpu")
INT8, FLOAT = ("--precision", "int8"), ("--precision", "float")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for index, [view] in enumerate(draw_people(100, 1, seed=3)):
        view.save(folder / f"{index:03}.png")
    return folder


@pytest.fixture(scope="module")
def quantise(tool, site, tmp_path_factory):
    def quantised(model, *flags):
        path = tmp_path_factory.mktemp("int8") / "model.safetensors"
        return path, tool.json("quantize", site, "-m", model, "-o", path, *CPU, *flags)

    return quantised


@pytest.fixture(scope="module")
def starter(quantise):
    return quantise(STARTER, "--max-distance", 2)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    torch.manual_seed(0)
    shape, form = VitShape(width=128, depth=3, hidden=256, patch=8, stride=8), replace(VIT_INPUT, height=32, width=16)
    export_vit(Vit(shape, form), path := tmp_path_factory.mktemp("vit") / "vit.safetensors")
    return path


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def distances(a, b):
    return np.linalg.norm(a - b, axis=1)


def test_the_file_gains_one_key_and_is_the_same_model_in_float(tool, starter, figures):
    path, report = starter
    before, after = metadata_of(STARTER), metadata_of(path)
    assert sorted(json.loads(after.pop("ranges"))["layers"]) == report["int8_layers"] and after == before
    assert all(
        tensor.tobytes() == load_file(path)[name].tobytes() for name, tensor in list(load_file(STARTER).items())[::9]
    )
    old, new = tool.json("info", STARTER), tool.json("info", path)
    assert (old["int8_layers"], new["int8_layers"]) == (None, report["int8_layers"])
    assert old["fingerprint"] == new["fingerprint"]
    assert np.array_equal(tool.embed(path, *figures, *FLOAT), tool.embed(STARTER, *figures))


def test_the_report_is_what_embed_gives_for_the_held_out_crops(tool, starter, site):
    path, report = starter
    exact, rounded = tool.embed(path, site, *FLOAT), tool.embed(path, *sorted(site.iterdir())[4::5], *INT8)
    cosines = np.sort((rounded * exact[4::5]).sum(1))
    assert (report["measured_crops"], report["held_out_crops"]) == (80, 20) and 0.95 < cosines[0] < 0.9999
    assert [report["worst_cosine"], report["median_cosine"]] == pytest.approx(
        [cosines[0], np.median(cosines)], abs=1e-5
    )
    others = 1 - np.eye(100)[4::5]
    is_same = (rounded @ exact.T * others).argmax(1) == (exact[4::5] @ exact.T * others).argmax(1)
    assert report["same_neighbour_share"] == is_same.mean() and 0 < report["clipped_share"] < 1e-3


def test_the_layers_that_hurt_most_stay_in_float_until_the_bound_holds(tool, quantise, vit, site, tmp_path):
    """One huge weight in each row leaves the others of that layer no levels."""
    tensors, metadata = load_file(vit), metadata_of(vit)
    norm, spoilt = [node for node in json.loads(metadata["graph"]) if node["op"] in ("layer_norm", "linear")][3:5]
    tensors[norm["weight"]][0] = tensors[norm["bias"]][0] = 0
    tensors[spoilt["weight"]][:, 0] = 100
    save_file(tensors, model := tmp_path / "spoilt.safetensors", metadata)
    sound, unbounded = (quantise(it, "--max-distance", 2)[1] for it in (vit, model))
    bound = 2 * np.sqrt(2 - 2 * sound["worst_cosine"])
    assert unbounded["kept_in_float"] == [] and np.sqrt(2 - 2 * unbounded["worst_cosine"]) > bound

    path, report = quantise(model, "--max-distance", bound)
    assert report["kept_in_float"] == [spoilt["name"]] and spoilt["name"] not in report["int8_layers"]
    held_out = sorted(site.iterdir())[4::5]
    assert 0 < distances(tool.embed(path, *held_out, *INT8), tool.embed(model, *held_out)).max() <= bound


def test_it_says_when_too_little_is_left(tool, vit, site, figures, tmp_path):
    result = tool.run("quantize", site, "-m", vit, "-o", path := tmp_path / "m", *CPU, "--max-distance", 1e-6)
    assert "too little is in 8 bits to be faster" in result.stderr and "0 layers" in result.stdout
    assert ", in float" in tool.run("embed", "-m", path, *CPU, figures[0]).stderr


def test_bad_crops_and_flags_are_refused_and_nothing_is_written(tool, model, site, figures, tmp_path):
    (alike := tmp_path / "alike").mkdir()
    pixels, noise = np.array(Image.open(figures[0])), np.random.default_rng(0)
    for index in range(100):
        Image.fromarray((pixels + noise.normal(0, 2, pixels.shape)).clip(0, 255).astype("u1")).save(
            alike / f"{index}.png"
        )
    for arguments, words in [
        (figures, "at least 100 crops, and there are 6"),
        ([alike], f"{alike}: the crops are all alike"),
        ([site, "--max-distance", 0], "must be above 0"),
        ([site, "--max-distance", "nan"], "must be above 0"),
        ([site, *INT8], "takes neither"),
        ([site, "--domain", "nowhere"], "nowhere"),
    ]:
        assert words in tool.run("quantize", *arguments, "-m", model, "-o", tmp_path / "m", status=2).stderr
    assert not (tmp_path / "m").exists()
    shutil.copy(STARTER, other := tmp_path / "other")
    assert "not replaced" in tool.run("quantize", site, "-m", model, "-o", other, status=2).stderr
    refusal = tool.run("embed", "-m", model, *INT8, figures[0], status=2).stderr
    assert str(model) in refusal and "reid-engine quantize" in refusal


@pytest.mark.parametrize(
    ("ranges", "words"),
    [
        ({"maps": {"nowhere": [0, 1]}, "layers": []}, 'no node called "nowhere"'),
        ({"maps": {}, "layers": ["nowhere"]}, 'no node called "nowhere"'),
        ({"maps": {"NODE": [2, 1]}, "layers": []}, "not a rising range"),
        ({"maps": {"NODE": [0, 1e30]}, "layers": []}, "not a rising range"),
        ({"maps": {}}, "layers"),
    ],
)
def test_damaged_ranges_are_refused(tool, model, tmp_path, ranges, words):
    metadata = metadata_of(model)
    metadata["ranges"] = json.dumps(ranges).replace("NODE", json.loads(metadata["graph"])[0]["name"])
    save_file(load_file(model), path := tmp_path / "model.safetensors", metadata)
    message = tool.run("info", path, status=2).stderr
    assert words in message and "ranges" in message and str(path) in message


@pytest.mark.parametrize("kind", ["cfd", "vit"])
def test_8_bits_are_near_float_and_do_not_depend_on_the_batch(tool, quantise, export, vit, figures, device, kind):
    """The GPU's start-up check runs too."""
    model = vit if kind == "vit" else export("--arch", "cfd-r50", "--width", "16")
    path, report = quantise(model, "--max-distance", 2)
    exact, rounded = tool.embed(model, *figures[:3]), tool.embed(path, *figures[:3], *INT8, device=device)
    assert 0 < distances(rounded, exact).max() < 1.5 * np.sqrt(2 - 2 * report["worst_cosine"])
    assert np.array_equal((rounded @ exact.T).argmax(1), range(3))
    alone = tool.run("embed", "-m", path, figures[2], *INT8, "--device", device, "--batch", 1, "--threads", 1)
    assert np.array_equal(np.float32(json.loads(alone.stdout)["embedding"]), rounded[2])
    assert ", in 8 bits" in alone.stderr and "warning" not in alone.stderr
    assert tool.json("bench", "-m", path, *INT8, *CPU, "--batch", 1, "--seconds", 0)["precision"] == "int8"


@pytest.mark.cuda
def test_a_gpu_takes_8_bits_by_itself_and_the_check_sees_them_fail(tool, starter, figures, gpu, monkeypatch):
    command = ["embed", "-m", starter[0], figures[0], "--device", "cuda", "--batch", 1]
    assert ", in 8 bits" in tool.run(*command, "--no-verify").stderr
    if "ptxsim" in gpu:
        monkeypatch.setenv("PTXSIM_BREAK", "integer_conv")
        assert "(kernel integer_conv" in tool.run(*command, status=2).stderr


def test_galleries_and_policies_work_in_both_precisions(tool, starter, tmp_path):
    path, crops = starter[0], sorted((ROOT / "examples/crops").iterdir())
    for made, used in ((FLOAT, INT8), (INT8, FLOAT)):
        gallery, policy = tmp_path / f"{made[1]}.safetensors", tmp_path / made[1]
        tool.run("embed", "-m", STARTER if made == FLOAT else path, *crops[1:], "-o", gallery, *CPU, *made)
        found = tool.json("search", gallery, crops[0], "-m", path, "--top", 2, *CPU, *used)
        assert {match["source"] for match in found["matches"]} == set(map(str, crops[1:3]))
        tool.run("forget", "add", policy, "one", *crops[:2], "-m", path, "--threshold", 0.9, *CPU, *made)
        records = tool.records(path, crops[0], crops[-1], "--forget", policy, *used)
        assert [record.get("suppressed", False) for record in records] == [True, False]


def test_eval_scores_each_mix_and_leaves_out_enrolled_pictures(tool, starter, tmp_path):
    draw_market_layout(tmp_path, people=4, images_each=4, seed=1)
    enrolled = sorted((tmp_path / "bounding_box_test").iterdir())[:1]
    model, policy = ["-m", starter[0], *CPU], tmp_path / "policy"
    tool.run("forget", "add", policy, enrolled[0].name[:4], *enrolled, *model, "--threshold", 0.99)
    mixes = [FLOAT, INT8, (*INT8, "--gallery-precision", "float")]
    found = [tool.json("eval", tmp_path, *model, "--false-match-rate", 0.2, "--forget", policy, *mix) for mix in mixes]
    assert {it["gallery"] for it in found} == {11} and len({it["threshold"] for it in found}) == 3


def test_adapt_keeps_the_ranges_and_its_domain_runs_in_8_bits(tool, starter, site, figures, tmp_path):
    crops, adapted = sorted(site.iterdir())[:16], tmp_path / "adapted"
    tool.run("adapt", *crops, "-m", starter[0], "--name", "gate", "-o", adapted, *CPU)
    exact, rounded = (tool.embed(adapted, *figures, "--domain", "gate", *it) for it in (FLOAT, INT8))
    assert 0 < distances(rounded, exact).max() < distances(tool.embed(adapted, *figures, *FLOAT), exact).min()
    refusal = tool.run("adapt", *crops, "-m", STARTER, "--name", "gate", "-o", adapted, *CPU, status=2).stderr
    assert "ranges for 8 bits" in refusal
