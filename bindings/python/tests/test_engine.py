"""Threads, tickets, galleries, policies, errors and the package itself."""

import faulthandler
import json
import logging
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata, resources

import numpy as np
import pytest
from conftest import PEOPLE, ROOT, run_tool

from reid_engine import DeviceError, Engine, FormatError, Frame


def test_threads_share_a_batch_and_wait_for_it_without_the_gil(scene, expected):
    pixels, boxes = scene
    engine = Engine(device="cpu", max_batch=8, max_wait=3600)
    frames = [Frame(pixels, boxes[[index % 2]], "rgb") for index in range(8)]
    # A call that held the GIL would keep the others out for the whole wait. This ends the run if so.
    faulthandler.dump_traceback_later(120, exit=True)
    with ThreadPoolExecutor(8) as pool:
        found = [embeddings.features for embeddings in pool.map(engine.embed, frames)]
    faulthandler.cancel_dump_traceback_later()
    assert np.array_equal(np.vstack(found), np.tile(expected, (4, 1)))


def test_a_ticket_outlives_its_frame_and_its_engine(scene, expected):
    pixels, engine = scene[0].copy(), Engine(device="cpu", max_wait=3600)
    ticket = engine.submit(Frame(pixels, scene[1], "rgb"))
    pixels[:] = 0
    with pytest.raises(TimeoutError):
        ticket.result(0.01)
    assert not ticket.done()
    del engine
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(found.features, expected) for found in pool.map(ticket.result, [60] * 3))
    assert ticket.done()


def test_a_full_queue_refuses_a_call_that_will_not_wait(scene):
    engine = Engine(device="cpu", max_queued=1)
    with pytest.raises(queue.Full):
        for _ in range(1000):
            engine.submit(Frame(*scene, "rgb"), block=False)


def test_a_gallery_is_changed_saved_and_searched(engine, expected, tmp_path):
    gallery = engine.gallery()
    assert (gallery.add(["zoë", "bob"], expected), gallery.add("gone", expected), gallery.remove("gone")) == (2, 2, 2)
    with pytest.raises(ValueError, match="b: it is not a unit-length"):
        gallery.add(["a", "b"], expected * [[1], [0]])
    with pytest.raises(ValueError, match="shape"):
        gallery.search(expected.reshape(4, -1))
    gallery.save(tmp_path / "gallery.safetensors")

    found = engine.gallery(tmp_path / "gallery.safetensors").search(expected, top=5)
    assert [[match.source for match in matches] for matches in found] == [["zoë", "bob"], ["bob", "zoë"]]
    assert found[0][1].similarity == pytest.approx(expected[0] @ expected[1], abs=1e-6)


@pytest.mark.parametrize("is_swapped_in", [False, True])
def test_a_policy_reaches_embeddings_and_galleries(scene, expected, policy, is_swapped_in):
    engine = Engine(device="cpu", policy=None if is_swapped_in else policy)
    gallery = engine.gallery()
    assert gallery.add(["first", "second"], expected) == (2 if is_swapped_in else 1)
    if is_swapped_in:
        engine.set_policy(policy)
    with pytest.raises(FileNotFoundError):
        engine.set_policy("nowhere")
    found = engine.embed(Frame(*scene, "rgb"))
    assert found.statuses == ["suppressed", "ok"] and np.array_equal(found.features, expected * [[0], [1]])
    assert [match.source for match in gallery.search(expected[0])[0]] == ["second"] and len(gallery) == 1


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"model": "nowhere"}, FileNotFoundError, "nowhere"),
        ({"policy": ""}, FileNotFoundError, "No such file"),
        ({"policy": __file__}, FormatError, "test_engine.py"),
        ({"device": "cuda:99"}, DeviceError, "CUDA is unavailable"),
        ({"max_batch": 0}, ValueError, "from 1 to 1024"),
        ({"max_wait": -1}, ValueError, "not a wait"),
    ],
)
def test_an_engine_that_cannot_start_says_why(settings, error, message):
    with pytest.raises(error, match=message):
        Engine(**settings)


def test_messages_go_to_logging(caplog):
    with caplog.at_level(logging.INFO, "reid_engine"):
        Engine(device="cpu")
    assert "running on cpu" in caplog.text


def test_the_package_is_typed_needs_only_numpy_and_exits_in_silence():
    assert resources.files("reid_engine").joinpath("py.typed").is_file()
    assert [needed.split(">")[0] for needed in metadata.requires("reid-engine")] == ["numpy"]
    script = """
import sys, numpy, reid_engine
engine = reid_engine.Engine(device="cpu")
ticket = engine.submit(reid_engine.Frame(numpy.zeros((9, 9, 3), "uint8"), None, "rgb"))
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_a_quantised_model_runs_in_either_precision(scene, tmp_path):
    run_tool("quantize", *[ROOT / "examples/crops"] * 9, "-o", path := tmp_path / "int8", "--max-distance", "2")
    for precision, words in (("int8", "in 8 bits"), ("float", "in float")):
        lines = run_tool("embed", *PEOPLE, "-m", path, "--precision", precision).splitlines()
        engine = Engine(path, precision=precision, device="cpu")
        found = engine.embed(Frame(*scene, "rgb")).features
        assert np.array_equal(found, np.float32([json.loads(line)["embedding"] for line in lines]))
        assert engine.device.endswith(words)
    with pytest.raises(ValueError, match="no ranges for 8 bits"):
        Engine(precision="int8", device="cpu")


def test_an_onnx_file_opens_with_a_preset(scene):
    path = ROOT / "tests/samples/tiny.onnx"
    for preset in ("torchreid", "openvino-retail"):
        lines = run_tool("embed", *PEOPLE, "-m", path, "--preset", preset).splitlines()
        found = Engine(path, preset=preset, onnx_output="embedding", device="cpu").embed(Frame(*scene, "rgb"))
        assert np.array_equal(found.features, np.float32([json.loads(line)["embedding"] for line in lines]))
    with pytest.raises(ValueError, match="not one of the presets"):
        Engine(path, preset="mine")
