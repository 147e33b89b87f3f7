"""`reid-engine bench` and `reid-train bench`: what they report and refuse. No test here judges a time."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image

from reid_train import cli
from reid_train.bench import int8, peers, report
from reid_train.bench.turns import Race, Runner
from reid_train.bench.work import Work
from reid_train.vit import VIT_INPUT, Vit, VitShape
from reid_train.vit_file import export_vit


def bench(tool, model, *flags, device="cpu", **options):
    return tool.json("bench", "-m", model, "--device", device, "--seconds", 0, *flags, **options)


def test_each_batch_size_is_measured_and_profiled(tool, model, device):
    results = bench(tool, model, "--batch", "2,1", "--profile", device=device)
    assert results["device"].startswith(device) and [row["batch"] for row in results["batches"]] == [2, 1]
    for row in results["batches"]:
        assert row["calls"] == 3 and row["cold_start_ms"] > 0 and row["peak_host_bytes"] > 1e6
        assert (row["device_bytes"] > 0) == (device == "cuda")
        for times in (row["end_to_end"], row["network"]):
            assert 0 < times["p50_ms"] <= times["p99_ms"]
            assert times["images_per_second"] >= 0.999 * 1000 * row["batch"] / times["p99_ms"]
        stem = row["steps"][0]
        seconds = stem["ms"] / 1000
        assert stem["flops_per_second"] * seconds == pytest.approx(row["batch"] * 2 * 32 * 16 * 8 * 3 * 49)
        values = row["batch"] * (64 * 32 * 3 + 32 * 16 * 8) + 8 * 3 * 49
        assert stem["bytes_per_second"] * seconds == pytest.approx(values * (2 if device == "cuda" else 4))
        for amount in ("flops", "bytes"):
            peak = row["peak"][f"{amount}_per_second"]
            assert peak > 0 and stem[f"share_of_peak_{amount}"] == pytest.approx(stem[f"{amount}_per_second"] / peak)


def test_the_table_has_a_row_for_each_batch_size(tool, model, figures):
    flags = ["--device", "cpu", "--seconds", 0, "--batch", "1,3", "--profile"]
    text = tool.run("bench", figures[0].parent, "-m", model, *flags).stdout
    assert [line.split()[:2] for line in text.splitlines()[-2:]] == [["1", "3"], ["3", "3"]]
    assert "Each step at batch 3" in text and text.count("% of peak") == 4 and " -" not in text


def test_bad_input_is_refused(tool, model, tmp_path):
    (tmp_path / "bad.png").write_text("no picture")
    (tmp_path / "empty").mkdir()
    for flags, message in [
        (["--batch", "1,0"], "--batch"),
        (["--batch", "5000"], "from 1 to 1024"),
        (["--seconds=-1"], "--seconds"),
        (["--tune"], "only the CUDA back end"),
        ([tmp_path / "bad.png"], "bad.png: not a JPEG"),
        ([tmp_path / "empty"], "empty: there are no images"),
    ]:
        assert message in tool.run("bench", "-m", model, "--device", "cpu", *flags, status=2).stderr


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_tuning_is_cached_and_changes_no_bit(tool, export, figures, device, tmp_path):
    model, env = export("--size", "32x16"), os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    by_rule = tool.embed(model, figures[0], "--batch", 1, device=device, env=env)
    tuning = bench(tool, model, "--batch", 1, "--tune", device=device, env=env)["tuning"]
    [cache], [row] = tmp_path.glob("reid-engine/tiles-*"), tuning["batches"]
    assert tuning["cache"] == str(cache) and row["tuned_ms"] > 0 and row["by_rule_ms"] > 0

    winners = json.loads(cache.read_text())
    assert len(winners) > 5
    largest, unknown = (json.dumps(dict.fromkeys(winners, kernel)) for kernel in ("conv_128x128", "conv_1x1"))
    for content in (largest, unknown, largest[:20]):
        cache.write_text(content)
        assert np.array_equal(tool.embed(model, figures[0], "--batch", 1, device=device, env=env), by_rule)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_an_unknown_code_path_is_refused(tool, model, figures, device):
    env = os.environ | {"REID_CUDA_PATH": "volta"}
    result = tool.run("embed", "-m", model, "--device", device, figures[0], env=env, status=2)
    assert 'REID_CUDA_PATH is "volta"' in result.stderr


def compare(tool, model, chart, *flags):
    options = ["-m", model, "--engine", tool.path, "--device", "cpu", "--rounds", 2, "--threads", 1, "--chart", chart]
    threads = torch.get_num_threads()
    try:
        return cli.main(["bench", *map(str, [*options, *flags])])
    finally:
        torch.set_num_threads(threads)


def test_peers_are_timed_only_if_they_agree(tool, model, tmp_path, capsys, monkeypatch):
    def broken(work):
        raise RuntimeError("out of memory\nat line 3")

    monkeypatch.setitem(peers.PEERS, "wrong", peers.Peer("wrong", lambda work: lambda: -work.network(work.images)))
    monkeypatch.setitem(peers.PEERS, "broken", peers.Peer("broken", broken))
    monkeypatch.setitem(peers.PEERS, "absent", peers.Peer("absent", broken, ("no_such_runtime",)))
    for name, chooses in (("coarse", False), ("as-is", True)):
        coarse = peers.Peer(name, lambda work: lambda: work.network(work.images).bfloat16(), chooses_precision=chooses)
        monkeypatch.setitem(peers.PEERS, name, coarse)
    flags = ["--batch", 5, "--json", "--peers", "channels-last,onnxruntime,tensorrt,wrong,broken,absent,coarse,as-is"]
    assert compare(tool, model, tmp_path / "chart.png", *flags) == 0
    results = json.loads(capsys.readouterr().out)
    assert [
        (runner["name"], len(runner["seconds"]), runner["problem"]) for runner in results["races"][0]["runners"]
    ] == [
        ("reid-engine", 2, None),
        ("eager, NHWC", 2, None),
        ("ONNX Runtime", 2, None),
        ("wrong", 0, "it differs from fp32 PyTorch by more than 1.0e-03"),
        ("broken", 0, "RuntimeError: out of memory"),
        ("absent", 0, "no_such_runtime is not installed"),
        ("coarse", 0, "it differs from fp32 PyTorch by more than 1.0e-03"),
        ("as-is", 2, None),
    ]
    assert results["races"][0]["runners"][-1]["distance"] > 1e-3
    assert list(results["footprints"]) == ["reid-engine", "PyTorch eager"]
    assert Image.open(tmp_path / "chart.png").width > 500


def test_a_race_in_8_bits_gives_each_runners_distance(tool, export, tmp_path, capsys, monkeypatch):
    swapped = peers.Peer("swapped", lambda work: lambda: work.network(work.images).flip(0))
    monkeypatch.setitem(peers.PEERS, "swapped", swapped)
    monkeypatch.setitem(peers.INT8_PEERS, "swapped", swapped)
    flags = ["--precision", "int8", "--batch", 2, "--json", "--no-footprint", "--peers", "eager,onnxruntime,swapped"]
    assert compare(tool, export("--width", "16"), tmp_path / "chart.png", *flags) == 0
    results = json.loads(capsys.readouterr().out)
    ours, in_float, theirs, wrong = results["races"][0]["runners"]
    assert "in int8" in results["title"] and "in 8 bits" in results["title"] and theirs["name"] == "ONNX Runtime"
    assert in_float["distance"] < 2e-4 < min(ours["distance"], theirs["distance"])
    assert [len(it["seconds"]) for it in (ours, in_float, theirs, wrong)] == [2, 2, 2, 0]
    assert "nearer to another picture" in wrong["problem"]


@torch.no_grad()
def test_the_export_for_tensor_rt_is_in_fp16_with_symmetric_levels(work):
    half = replace(work, network=work.network.half(), images=work.images.half(), calibration=work.images)
    model = onnx.load(path := int8.with_rounding_nodes(half, for_tensor_rt=True))
    zeros = [onnx.numpy_helper.to_array(it) for it in model.graph.initializer if it.name.endswith("zero_point")]
    assert zeros and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    [found] = ReferenceEvaluator(str(path)).run(None, {"images": half.images.numpy()})
    assert found.dtype == np.float16 and 0 < np.abs(found - half.network(half.images).numpy()).max() < 0.1


@pytest.fixture
def work(tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten()).eval()
    return Work.on("cpu", network, torch.randn(2, 3, 6, 4), 1, tmp_path)


@torch.no_grad()
def test_a_compiled_peer_has_its_weights_as_constants(work, monkeypatch):
    from torch._inductor import compile_fx

    inputs = []

    def without_a_compiler(graph, example_inputs, **_):
        inputs.append(len(example_inputs))
        return graph.forward

    monkeypatch.setattr(compile_fx, "compile_fx", without_a_compiler)
    for name in ("compile", "max-autotune"):
        torch.compiler.reset()
        assert torch.allclose(peers.PEERS[name].start(work)(), work.network(work.images), atol=1e-5)
    assert inputs == [1, 1] and not compile_fx.config.freezing


@torch.no_grad()
def test_an_export_with_nhwc_input_is_the_same_network(work):
    nhwc = work.nhwc_input()
    assert nhwc.images.shape == (2, 6, 4, 3) and nhwc.onnx != work.onnx
    assert torch.allclose(peers.onnx_runtime(nhwc)(), work.network(work.images), atol=1e-5)


def test_an_engine_that_disagrees_is_not_timed(tool, model, export, tmp_path, capsys):
    """The stand-in runs the real engine on other weights."""
    arguments = f"[{str(export('--seed', '1'))!r} if word == {str(model)!r} else word for word in sys.argv]"
    (engine := tmp_path / "engine").write_text(
        f"#!{sys.executable}\nimport os, sys\nos.execv({str(tool.path)!r}, {arguments})"
    )
    engine.chmod(0o755)
    assert compare(tool, model, tmp_path / "chart.png", "--batch", 1, "--no-footprint", "--engine", engine) == 1
    assert "not timed: it differs" in capsys.readouterr().out and not (tmp_path / "chart.png").exists()


def test_a_model_with_adapters_is_compared_on_mixed_routes(tool, tmp_path, capsys):
    torch.manual_seed(0)
    network = Vit(VitShape(width=64, depth=2, hidden=64, patch=8, stride=8), replace(VIT_INPUT, height=32, width=16))
    network.add_adapters(1, 4, 8, alpha=32, shared=False)
    for name, parameter in network.named_parameters():
        if name.endswith(".up"):
            parameter.data.normal_(std=0.1)
    export_vit(network, tmp_path / "model.safetensors")
    flags = ["--batch", 3, "--peers", "eager", "--no-footprint"]
    assert compare(tool, tmp_path / "model.safetensors", tmp_path / "chart.png", *flags) == 0
    assert "not timed" not in capsys.readouterr().out


def test_the_ratio_is_the_median_of_each_rounds():
    runners = [Runner("reid-engine", 0, None, [1, 2, 4, 1, 1]), Runner("peer", 0, None, [2, 2, 12, 4, 5])]
    assert report.table("", [Race(2, "cpu", runners)], {}).endswith("2000.000   0.0e+00  3.00x (2.00 to 4.00)")
