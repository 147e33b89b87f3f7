"""ONNX files as PyTorch exports them, against ONNX Runtime; and their preprocessing, against Pillow and OpenCV."""

import json
import os
import threading
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from safetensors import safe_open
from torch import nn
from torch.nn import functional

HEIGHT, WIDTH = 48, 24
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
BOUNDS = {"cpu": 2e-4, "cuda": 1e-2}


def unit(inputs, outputs, kernel=1, stride=1, groups=1, norm=nn.BatchNorm2d, relu=True):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, norm(outputs), nn.ReLU() if relu else nn.Identity())


def instance_norm(channels):
    return nn.InstanceNorm2d(channels, affine=True)


class Net(nn.Module):
    """A forward function, with the layers that it uses."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.run, self.layers = forward, nn.ModuleDict(layers)

    def forward(self, x):
        return self.run(x, **self.layers)


def ibn(channels):
    def forward(x, first, rest):
        halves = torch.split(x, channels // 2, 1)
        return torch.cat([first(halves[0].contiguous()), rest(halves[1].contiguous())], 1)

    return Net(forward, first=instance_norm(channels // 2), rest=nn.BatchNorm2d(channels // 2))


def fast_reid():
    """Its own normalisation, a ceil-mode pool, IBN, a projection, GeM and a neck."""

    def forward(x, stem, main, shortcut, neck):
        x = (x - 255 * torch.from_numpy(MEAN).view(1, 3, 1, 1)) / (255 * torch.from_numpy(STD).view(1, 3, 1, 1))
        x = functional.max_pool2d(stem(x), 3, 2, ceil_mode=True)
        x = torch.relu(main(x) + shortcut(x)).clamp(min=1e-6).pow(2.5)
        return neck(functional.adaptive_avg_pool2d(x, 1).pow(1 / 2.5))[..., 0, 0]

    main = nn.Sequential(unit(64, 24, norm=ibn), unit(24, 32, 3, 2, groups=4), unit(32, 40, relu=False))
    return Net(
        forward, stem=unit(3, 64, 7, 2), main=main, shortcut=unit(64, 40, 1, 2, relu=False), neck=nn.BatchNorm2d(40)
    )


def osnet():
    """Depthwise streams under one gate, instance norm before and after a sum, an average pool and a linear head."""

    def forward(x, stem, one, two, gate, widen, after, head):
        x = stem(x)
        streams = sum(stream * gate(stream) for stream in (one(x), two(x)))
        x = functional.avg_pool2d(torch.relu(after(torch.relu(widen(streams) + x) + x)), 2)
        x = functional.adaptive_avg_pool2d(x * x.new_tensor(0.5), 1)
        return head(x.view(x.size(0), -1))

    def light():
        return nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), unit(16, 16, 3, groups=16))

    return Net(
        forward,
        stem=unit(3, 16, 7, 2, norm=instance_norm),
        one=light(),
        two=nn.Sequential(light(), light()),
        gate=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 3, 1), nn.ReLU(), nn.Conv2d(3, 16, 1), nn.Sigmoid()),
        widen=unit(16, 16, norm=instance_norm, relu=False),
        after=nn.BatchNorm2d(16),
        head=nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU()),
    )


def youtu():
    """Mean and maximum side by side, a linear layer with no bias, and its own L2 normalisation."""

    def forward(x, body, head):
        x = body(x)
        return functional.normalize(head(torch.cat([x.flatten(2).mean(2), x.amax((2, 3))], 1)))

    body = nn.Sequential(unit(3, 16, 3, 2), nn.MaxPool2d(3, 2, 1), unit(16, 24, 3))
    return Net(forward, body=body, head=nn.Sequential(nn.Linear(48, 16, bias=False), nn.BatchNorm1d(16)))


def pixels_of(files, resample=Image.Resampling.BILINEAR):
    return np.stack([np.float32(Image.open(file).resize((WIDTH, HEIGHT), resample)) for file in files])


def imagenet(pixels):
    return ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2)


def export(make, images, path, opset=17, batch=None, **options):
    """Batch norms are fitted on `images`, which keeps them apart."""
    torch.manual_seed(0)
    network, images = make(), torch.from_numpy(images)
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            module.momentum, module.eps = 1.0, 1e-2
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.2)
    network(images)
    options |= {"dynamic_axes": None if batch else {"x": {0: "batch"}}, "input_names": ["x"], "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (images[: batch or 1],), path, opset_version=opset, **options)
    return path


def onnx_runtime(path, images):
    session = onnxruntime.InferenceSession(path)
    batch = session.get_inputs()[0].shape[0]
    batches = images.reshape(-1, batch if isinstance(batch, int) else 1, *images.shape[1:])
    rows = np.vstack([session.run(None, {"x": np.ascontiguousarray(part)})[0] for part in batches])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def assert_close(found, expected, device="cpu"):
    apart = np.linalg.norm(expected[:, None] - expected, axis=2)[np.triu_indices(len(expected), 1)].min()
    assert apart >= 10 * BOUNDS[device] and np.linalg.norm(found - expected, axis=1).max() <= BOUNDS[device]


def operators(tool, path, *flags):
    tool.run("convert", path, "-o", converted := path.with_suffix(".safetensors"), *flags)
    with safe_open(converted, "np") as file:
        return " ".join(node["op"] for node in json.loads(file.metadata()["graph"]))


@pytest.fixture(scope="module")
def small(figures, tmp_path_factory):
    return export(youtu, imagenet(pixels_of(figures)), tmp_path_factory.mktemp("onnx") / "small.onnx")


@pytest.mark.parametrize(
    ("opset", "batch", "is_folded"),
    [(9, None, True), (11, None, False), (13, 2, True), (18, None, True), (20, 1, True)],
)
@pytest.mark.parametrize(
    ("make", "lowered"),
    [
        (fast_reid, "conv max_pool conv instance_norm conv conv conv gem embedding"),
        (
            osnet,
            "conv instance_norm conv conv conv conv conv conv gate gate "
            "conv instance_norm affine affine average_pool affine global_pool conv embedding",
        ),
        (youtu, "conv max_pool conv global_pool global_pool concat conv embedding"),
    ],
)
def test_each_family_fuses_and_matches(tool, figures, device, tmp_path, make, lowered, opset, batch, is_folded):
    flags, images = [], imagenet(pixels_of(figures))
    if make is fast_reid:
        flags, images = ["--preset", "fast-reid"], pixels_of(figures, Image.Resampling.BICUBIC).transpose(0, 3, 1, 2)
    path = export(make, images, tmp_path / "model.onnx", opset, batch, do_constant_folding=is_folded)
    assert operators(tool, path, *flags) == lowered
    assert_close(tool.embed(path, *figures[:3], *flags, device=device), onnx_runtime(path, images)[:3], device)


def test_the_converted_file_is_the_same_model_and_says_nothing_more(tool, small, figures, tmp_path):
    direct = tool.run("embed", "-m", small, "--device", "cpu", figures[0])
    assert "assuming RGB at 48x24 with ImageNet's mean, ImageNet's std, Pillow's bilinear filter" in direct.stderr
    for _ in range(2):
        tool.run("convert", small, "-o", converted := tmp_path / "model.safetensors")
    again = tool.run("embed", "-m", converted, "--device", "cpu", figures[0])
    assert (again.stdout, again.stderr) == (direct.stdout, "")
    assert tool.json("info", small) == tool.json("info", converted) != tool.json("info", small, "--preset", "tao")


def test_flags_set_the_preprocessing(tool, small, figures):
    mean, std = np.float32([0.3, 0.5, 0.6]), np.float32([0.2, 0.3, 0.4])
    images = ((pixels_of(figures) / 255 - mean) / std)[..., ::-1].transpose(0, 3, 1, 2)
    found = tool.embed(small, *figures, "--preset", "tao", "--mean", "0.3,0.5,0.6", "--std", "0.2, 0.3, 0.4", "--bgr")
    assert_close(found, onnx_runtime(small, images))
    assert tool.json("info", small, "--size", "64x40")["input"]["width"] == 40


def test_opencvs_linear_filter_is_matched_bit_for_bit(tool, small, device, tmp_path):
    random = np.random.default_rng(0)
    sizes = [(1, 1), (7, 19), (24, 100), (48, 96), (25, 47), (90, 11), (201, 517), (3, 700)]
    for index, (width, height) in enumerate(sizes):
        Image.fromarray(pixels := random.integers(0, 256, (height, width, 3), np.uint8)).save(
            tmp_path / f"a{index}.png"
        )
        Image.fromarray(cv2.resize(pixels, (WIDTH, HEIGHT))).save(tmp_path / f"b{index}.png")
    rows = tool.embed(small, tmp_path, "--preset", "youtu", device=device)
    assert np.array_equal(rows[: len(sizes)], rows[len(sizes) :])
    assert not np.array_equal(rows[1], tool.embed(small, tmp_path / "a1.png", device=device)[0])


def test_opencvs_cubic_filter_is_matched_within_one_level(tool, tmp_path):
    """This network's embedding is its whole input, beside a constant that gives the scale."""
    whole = nn.Conv2d(3, 3 * 16 * 16 + 8, 16)
    whole.weight.data = torch.eye(*whole.weight.flatten(1).shape).view_as(whole.weight)
    whole.bias.data = functional.pad(torch.zeros(768), (0, 8), value=1.0)
    path = export(lambda: whole, np.zeros((1, 3, 16, 16), np.float32), tmp_path / "whole.onnx")
    random = np.random.default_rng(0)
    for width, height in [(1, 1), (7, 5), (16, 40), (37, 9), (100, 211)]:
        Image.fromarray(pixels := random.integers(0, 256, (height, width, 3), np.uint8)).save(tmp_path / "a.png")
        [row] = tool.embed(path, tmp_path / "a.png", "--mean", "0,0,0", "--std", "1,1,1", "--resize", "opencv-cubic")
        found = np.round(255 * row[:768] / row[-1]).reshape(3, 16, 16).transpose(1, 2, 0)
        assert np.abs(found - cv2.resize(pixels, (16, 16), interpolation=cv2.INTER_CUBIC)).max() <= 1


def test_weights_may_lie_beside_the_file_but_nowhere_else(tool, small, figures, tmp_path):
    onnx.save(onnx.load(small), path := tmp_path / "model.onnx", save_as_external_data=True, location="outside")
    assert np.array_equal(tool.embed(path, figures[0]), tool.embed(small, figures[0]))
    (tmp_path / "outside").write_bytes(b"short")
    assert "cut short" in tool.run("info", path, status=2).stderr
    path.write_bytes(path.read_bytes().replace(b"\x07outside", b"\x07../else"))
    assert "which is outside the model's folder" in tool.run("info", path, status=2).stderr


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (nn.Softplus(), '"/1/Softplus": Softplus: this operator is not supported'),
        (nn.Sigmoid(), '"/1/Sigmoid": Sigmoid: it is supported only within'),
        (nn.Conv2d(8, 12, 1), '"/1/Conv": it has 12 output channels'),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), "windows at the edge"),
    ],
)
def test_an_unsupported_node_is_named(tool, tmp_path, middle, message):
    network = nn.Sequential(nn.Conv2d(3, 8, 1), middle, nn.AdaptiveAvgPool2d(1))
    path = export(lambda: network, np.zeros((1, 3, HEIGHT, WIDTH), np.float32), tmp_path / "model.onnx")
    error = tool.run("info", path, status=2).stderr
    assert message in error and str(path) in error


def test_bad_files_and_flags_are_refused_and_nothing_is_lost(tool, small, model, figures, tmp_path):
    (cut := tmp_path / "cut.onnx").write_bytes(small.read_bytes()[:5000])
    (text := tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    images = imagenet(pixels_of(figures))
    own = model.read_bytes()
    for arguments, message in [
        (["info", cut], "cut.onnx: not a whole ONNX file"),
        (["info", text], "text.onnx: it is a Git LFS pointer"),
        (
            ["info", export(youtu, images, tmp_path / "old.onnx", opset=8)],
            "its opset is 8; export it again with one from 9 to 23",
        ),
        (["info", export(lambda: unit(3, 8), images, tmp_path / "map.onnx")], "is not one vector for each image"),
        (["info", export(fast_reid, images, tmp_path / "scaled.onnx")], "it normalises pixels itself"),
        (["info", small, "--mean", "123.7,116.3,103.5"], "divide them by 255"),
        (["info", small, "--mean=-123.7,-116.3,-103.5"], "divide them by 255"),
        (["info", small, "--std", "58.395,57.12,57.375"], "the std is [58.395, 57.12, 57.375], but"),
        (["info", small, "--std", "1,0,1"], "std positive"),
        (["info", small, "--size", "9000x9000"], "not within 1 to 2048"),
        (["info", model, "--preset", "tao"], "only an .onnx model"),
        (["convert", model, "-o", tmp_path / "out.safetensors"], "not an .onnx file"),
        (["convert", small, "-o", small], "name it .safetensors"),
        (["convert", small, "-o", model], "is not a model that `convert` wrote"),
    ]:
        assert message in tool.run(*arguments, status=2).stderr
    assert model.read_bytes() == own


def test_a_hub_file_is_downloaded_once(tool, small, tmp_path):
    content, requests = small.read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            if not self.path.startswith("/owner/repo/resolve/") or self.path.endswith("/no.onnx"):
                return self.send_error(404)
            self.send_response(302)
            self.send_header("x-repo-commit", "c" * 40)
            self.send_header("location", "/stored/" + self.path.rpartition("/")[2])
            return self.end_headers()

        def do_GET(self):
            if not self.path.startswith("/stored/"):
                return self.do_HEAD()
            self.send_response(200)
            self.send_header("content-length", len(content))
            self.end_headers()
            return self.wfile.write(content[:99] if self.path.endswith("/cut.onnx") else content)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HOME": os.devnull}
        try:
            assert tool.json("info", "hf:owner/repo/onnx/small.onnx", env=env) == tool.json("info", small)
            asked = len(requests)
            tool.run("info", "hf:owner/repo/onnx/small.onnx", env=env)
            assert len(requests) == asked > 0
            for name in ("hf:owner/repo/no.onnx", "hf:owner/repo/cut.onnx"):
                assert f"error: {name}: " in tool.run("info", name, env=env, status=2).stderr
            for name in ("hf:owner/small.onnx", "hf:owner/repo/../../small.onnx"):
                assert "is not OWNER/REPO/FILE" in tool.run("info", name, env=env, status=2).stderr
        finally:
            server.shutdown()
    cached = try_to_load_from_cache("owner/repo", "onnx/small.onnx", tmp_path / "hub")
    assert [str(path) for path in tmp_path.rglob("*.onnx")] == [cached]
