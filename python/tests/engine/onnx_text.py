"""ONNX files from text, with the same bytes whatever the versions of PyTorch and NumPy.

The text is ONNX's own syntax for nodes, with constants written in place: `W[8, 3]` is a weight of that shape, `P[8]` a
positive one, `I[0, -1]` a list of integers, `I(0)` one integer and `F(0.5)` one float. The input is x and the output y.
"""

import hashlib
import math
import re
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

CONSTANT = re.compile(r"\b([WPI])\[([^\]]*)\]|\b([IF])\(([^)]*)\)")


def noise(seed: int, shape: list[int]) -> np.ndarray:
    """Uniform from -1 to 1."""
    levels = np.frombuffer(hashlib.shake_128(str(seed).encode()).digest(2 * math.prod(shape)), "<i2")
    return levels.reshape(shape) / 2**15


def constant(match: re.Match[str], seed: int) -> np.ndarray:
    if match[3]:
        return np.array(float(match[4]), np.int64 if match[3] == "I" else np.float32)
    numbers = [int(number) for number in match[2].split(",")]
    if match[1] == "I":
        return np.array(numbers, np.int64)
    if match[1] == "P":
        return np.float32(1 + noise(seed, numbers) / 2)
    is_vector = math.prod(numbers) == max(numbers)
    return np.float32(noise(seed, numbers) * (0.25 if is_vector else math.sqrt(4 / math.prod(numbers[1:]))))


def parse(nodes: str, opset: int = 17, shape: str = "1, 3, 16, 8", outputs: str = "y") -> onnx.ModelProto:
    weights: list[onnx.TensorProto] = []

    def named(match: re.Match[str]) -> str:
        weights.append(numpy_helper.from_array(constant(match, len(weights)), f"w{len(weights)}"))
        return weights[-1].name

    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} net (float[{shape}] x) => ({outputs}) {{{CONSTANT.sub(named, nodes)}}}")
    model.graph.initializer.extend(weights)
    return model


def write(path: Path, nodes: str, opset: int = 17, shape: str = "1, 3, 16, 8", outputs: str = "y") -> Path:
    onnx.save(parse(nodes, opset, shape, outputs), path)
    return path
