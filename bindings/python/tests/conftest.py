"""The installed wheel, checked against the command line."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reid_engine import Engine

ROOT = Path(__file__).parents[3]
TOOL = os.environ.get("REID_ENGINE", ROOT / "target/release/reid-engine")
PEOPLE = [ROOT / f"examples/crops/person{person}_view1.png" for person in (1, 2)]


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a CUDA driver")


def run_tool(*arguments):
    return subprocess.run([TOOL, *arguments, "--device", "cpu"], check=True, capture_output=True, text=True).stdout


@cache
def has_gpu():
    return bool(json.loads(run_tool("doctor", "--json"))["system"]["gpus"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not os.environ.get("REID_REQUIRE_CUDA") and not has_gpu():
        pytest.skip("needs a CUDA driver")


@pytest.fixture(scope="session")
def engine():
    return Engine(device="cpu")


@pytest.fixture(scope="session")
def scene():
    """An RGB frame with two people in it, and their boxes."""
    frame, boxes = Image.new("RGB", (400, 300), "grey"), []
    for path, left in zip(PEOPLE, (11, 201), strict=True):
        with Image.open(path) as person:
            frame.paste(person, (left, 7))
            boxes.append([left, 7, left + person.width, 7 + person.height])
    return np.asarray(frame), np.array(boxes, np.float32)


@pytest.fixture(scope="session")
def expected():
    """The command line's embeddings of those people's own files."""
    return np.array([json.loads(line)["embedding"] for line in run_tool("embed", *PEOPLE).splitlines()], np.float32)


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    """It forgets the first person."""
    path = tmp_path_factory.mktemp("policy") / "policy.safetensors"
    run_tool("forget", "add", path, "first", PEOPLE[0], "--threshold", "0.99")
    return path
