"""`convert` finds wrong preprocessing: by scores on labelled pictures, and with none by a network's blindness."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_text import parse, write
from PIL import Image

PEOPLE = 8


@pytest.fixture(scope="module")
def blue_network(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Each output is a ramp over some levels of the first channel, and is flat for inputs near zero."""
    model = parse("a = Conv(x, W[16, 3, 1, 1], W[16]) b = Clip(a, F(0), F(6)) y = GlobalAveragePool(b)")
    weight, bias = np.zeros((16, 3, 1, 1), np.float32), np.float32(-0.4 * np.linspace(10, 235, 16))
    weight[1:, 0], bias[0] = 0.4, 1
    for tensor, values in zip(model.graph.initializer, [weight, bias], strict=False):
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    onnx.save(model, path := tmp_path_factory.mktemp("network") / "blue.onnx")
    return path


def write_people(folder: Path, count: int = PEOPLE) -> Path:
    """Only blue tells them apart."""
    random = np.random.default_rng(0)
    for person in range(count):
        (folder / str(person)).mkdir(parents=True)
        for view in range(2):
            colour = (*random.integers(0, 256, 2), 30 + 28 * person + view)
            Image.new("RGB", (8, 16), tuple(map(int, colour))).save(folder / f"{person}/{view}.png")
    return folder


def test_the_best_preset_and_order_are_taken(tool: Any, blue_network: Path, tmp_path: Path) -> None:
    people, output = write_people(tmp_path / "people"), tmp_path / "model.safetensors"
    command = ["convert", blue_network, "--try", people, "-o", output, "--device", "cpu", "--resize", "opencv-cubic"]
    result = tool.run(*command, "--json")
    rows = json.loads(result.stdout)
    assert len({(row["preset"], row["bgr"]) for row in rows}) == 12
    assert [(row["preset"], row["bgr"], row["mAP"]) for row in rows[:2]] == [
        ("fast-reid", True, 100),
        ("openvino-retail", True, 100),
    ]
    assert all(row["mAP"] < 50 for row in rows[2:])
    assert "2 choices share the best score" in result.stderr and "taking --preset fast-reid --bgr" in result.stderr
    assert tool.json("info", output) == tool.json("info", blue_network, "--preset", "openvino-retail", *command[-2:])

    worse = next(row for row in rows if (row["preset"], row["bgr"]) == ("openvino-retail", False))
    scores = tool.json("eval", people, "-m", blue_network, "--preset", "openvino-retail", "--rgb", *command[-4:])
    assert (worse["rank1"], worse["mAP"]) == pytest.approx((scores["rank1"], scores["mAP"]), abs=0.01)
    assert " ".join(tool.run(*command).stdout.splitlines()[1].split()) == "--preset fast-reid --bgr 100.00 100.00"


def test_an_unreadable_picture_is_named_once(tool: Any, blue_network: Path, tmp_path: Path) -> None:
    people, output = write_people(tmp_path / "people"), tmp_path / "model.safetensors"
    (people / "0/broken.png").write_text("no picture")
    result = tool.run("convert", blue_network, "--try", people, "-o", output, "--device", "cpu", status=1)
    assert result.stderr.count("broken.png") == 1 and output.exists()


def test_a_choice_that_cannot_run_loses(tool: Any, tmp_path: Path) -> None:
    """Three groups cannot take BGR, and raw levels overflow."""
    nodes = "a = Conv<group=3>(x, P[24, 1, 1, 1]) b = Abs(a) c = Mul(b, F(1e37)) d = Elu(c) e = Mul(d, F(1e-37))"
    path = write(tmp_path / "grouped.onnx", nodes + " y = GlobalMaxPool(e)")
    people = write_people(tmp_path / "people")
    rows = tool.json("convert", path, "--try", people, "-o", tmp_path / "model.safetensors", "--device", "cpu")
    assert {row["preset"] for row in rows[:4] if "mAP" in row} == {"torchreid", "transreid", "tao", "youtu"}
    assert all(("cannot take BGR" if row["bgr"] else "got no embedding") in row["error"] for row in rows[4:])


def test_a_trial_that_cannot_be_held_writes_nothing(tool: Any, blue_network: Path, tmp_path: Path) -> None:
    people, output = write_people(tmp_path / "people"), tmp_path / "model.safetensors"
    for arguments, message in [
        ([blue_network, "--try", tmp_path / "nothing"], "nothing: No such file"),
        ([blue_network, "--try", write_people(tmp_path / "alone", 1)], "alone: it shows only one person"),
        ([blue_network, "--try", people, "--preset", "tao"], "cannot be used with"),
        ([write(tmp_path / "bad.onnx", "y = Cos(x)"), "--try", people], 'bad.onnx: node "Cos 0"'),
    ]:
        assert message in tool.run("convert", *arguments, "-o", output, "--device", "cpu", status=2).stderr
    assert not output.exists()


def test_with_no_labels_a_blind_model_is_warned_of(tool: Any, blue_network: Path, tmp_path: Path) -> None:
    def messages(path: Path, *flags: str) -> str:
        return tool.run("convert", path, "-o", tmp_path / "model.safetensors", *flags).stderr

    assert "warning: the model maps unlike pictures to nearly one point (similarity 1.0000)" in messages(blue_network)
    assert "warning" not in messages(blue_network, "--preset", "openvino-retail")
    path = write(tmp_path / "huge.onnx", "a = Conv(x, P[8, 3, 1, 1]) b = Mul(a, F(1e37)) y = GlobalMaxPool(b)")
    assert "warning: the model gives no embedding" in messages(path, "--preset", "fast-reid")
