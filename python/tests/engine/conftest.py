"""The built command-line tool, tested from outside against PyTorch, Pillow and NumPy."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from reid_train import cli
from reid_train.figures import draw_people

ENGINE = Path(os.environ.get("REID_ENGINE", Path(__file__).parents[3] / "target/release/reid-engine")).resolve()
NARROW = ("--arch", "cfd-r18", "--width", "8", "--size", "64x32")


class Tool:
    path = ENGINE

    def run(self, *arguments, status=0, **options):
        result = subprocess.run([ENGINE, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)
        assert result.returncode == status, result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def records(self, model, *arguments, device="cpu", **options):
        # Stepping down would hide a wrong kernel from the test.
        flags = ["--device", device, "--no-verify"]
        lines = self.run("embed", "-m", model, *flags, *arguments, **options).stdout.split("\n")
        return [json.loads(line) for line in lines[:-1]]

    def embed(self, model, *arguments, **options):
        return np.array([record["embedding"] for record in self.records(model, *arguments, **options)], np.float32)


@cache
def has_gpu():
    return bool(Tool().json("doctor", "--device", "cpu")["system"]["gpus"])


@pytest.fixture(scope="session")
def tool(tmp_path_factory):
    """Its checks and its tuning stay out of the user's cache, though downloaded models are still kept there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield Tool()


@pytest.fixture
def gpu():
    """Its name."""
    if not os.environ.get("REID_REQUIRE_CUDA") and not has_gpu():
        pytest.skip("needs a CUDA driver")
    return Tool().json("doctor", "--device", "cpu")["system"]["gpus"][0]["name"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not os.environ.get("REID_REQUIRE_CUDA") and not has_gpu():
        pytest.skip("needs a CUDA driver")
    return request.param


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """Exports seeded random weights: a narrow network, with these flags changed."""

    @cache
    def exported(*flags):
        path = tmp_path_factory.mktemp("model") / "model.safetensors"
        assert cli.main(["export", "--random", *NARROW, *flags, "-o", str(path)]) == 0
        return path

    return exported


@pytest.fixture(scope="session")
def model(export):
    return export()


@pytest.fixture(scope="session")
def figures(tmp_path_factory):
    """PNG files of six drawn people."""
    folder = tmp_path_factory.mktemp("figures")
    for index, [view] in enumerate(draw_people(6, 1, seed=5)):
        view.save(folder / f"{index}.png")
    return sorted(folder.iterdir())
