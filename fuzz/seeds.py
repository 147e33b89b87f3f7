"""Writes the files that fuzzing starts from into seeds/. Between them they use every operator."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from safetensors.numpy import save

HERE = Path(__file__).parent
Fields = dict[str, Any]


class Graph:
    """A model file on 16x8 pixels, whose sections each take and give eight channels."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.tensors: Fields = {}
        self.nodes: list[Fields] = []
        self.adapters: Fields = {}
        self.conv(8, 3, 3, stride=2, activation="relu")

    @property
    def last(self) -> str:
        return self.nodes[-1]["name"] if self.nodes else "image"

    def tensor(self, *shape: int, centre: float = 0.0) -> str:
        name = f"t{len(self.tensors)}"
        spread = 0.1 if centre else np.prod(shape[1:] or 64) ** -0.5
        self.tensors[name] = self.random.normal(centre, spread, shape).astype(np.float32)
        return name

    def pair(self, *shape: int, centre: float = 0.0) -> Fields:
        return {"weight": self.tensor(*shape, centre=centre), "bias": self.tensor(shape[0])}

    def node(self, op: str, **fields: Any) -> str:
        self.nodes.append({"name": f"n{len(self.nodes)}", "op": op, "input": self.last} | fields)
        return self.last

    def conv(self, outputs: int, inputs: int, kernel: int, **fields: Any) -> str:
        window = {"stride": 1, "padding": kernel // 2}
        return self.node("conv", **self.pair(outputs, inputs, kernel, kernel) | window | fields)

    def excitation(self) -> Fields:
        return {"fc1": self.pair(2, 8), "fc2": self.pair(8, 2)}

    def filters(self) -> None:
        block = self.node("max_pool", kernel=3, stride=1, padding=1, ceil=True)
        shortcut = self.conv(8, 8, 1)
        self.conv(8, 1, 3, groups=8, input=block, activation="relu")
        self.conv(8, 4, 1, groups=2, residual=shortcut)
        self.node("average_pool", kernel=3, stride=1, padding=1)

    def channels(self) -> None:
        block = self.node("affine", **self.pair(8, centre=1), activation="relu")
        self.node("instance_norm", **self.pair(4, centre=1), epsilon=1e-5, residual=block)
        self.node("gate", **self.excitation(), residual=block)
        self.conv(24, 8, 1)
        self.node("non_local")
        self.node("concat", second=block)
        self.conv(8, 16, 1, activation="gelu")

    def modules(self) -> None:
        rows = {name: self.tensor(2, 8, centre=centre) for name, centre in [("weight", 1), ("variance", 1)]}
        per_domain = {"kind": "domain", "bias": self.tensor(2, 8), "mean": self.tensor(2, 8)} | rows
        csbn = {"statistics": per_domain, "centre": self.tensor(8), "gate": self.pair(8)}
        cin = {"statistics": {"kind": "instance"} | self.pair(8, centre=0.3)}
        self.node("cfd", csbn=csbn, splits=[self.excitation(), self.excitation()], cin=cin)
        splits = [self.excitation() | {"spatial": self.pair(1, 2, 7, 7)} for _ in range(2)]
        self.node("cfd", csbn={"statistics": {"kind": "folded"} | self.pair(8, centre=4)}, splits=splits)

    def transformer(self) -> None:
        tokens = self.node("tokens", class_token=self.tensor(8), positions=self.tensor(33, 8))
        self.node("layer_norm", **self.pair(8, centre=1), epsilon=1e-6)
        self.node("linear", **self.pair(192, 8))
        self.node("attention", heads=1)
        adapted = self.node("linear", **self.pair(8, 64), residual=tokens)
        self.adapters[adapted] = {
            name: {"down": self.tensor(2, 64), "up": self.tensor(8, 2), "scale": 0.5} for name in ["retain", "forget"]
        }

    def heads(self) -> None:
        features = self.last
        first = self.node("class_token")
        self.node("gem", input=features, p=self.tensor(1, centre=3))
        both = self.node("concat", second=first)
        self.node("global_pool", input=features, kind="mean")
        self.node("concat", second=both)
        self.node("linear", **self.pair(8, 24))

    def file(self) -> bytes:
        self.node("embedding", neck=self.pair(8, centre=1))
        described = {
            "input": {"height": 16, "width": 8, "mean": [0.5] * 3, "std": [0.25] * 3, "resize": "pillow-bilinear"},
            "domains": [{"name": name, "trained": True} for name in ["indoor", "outdoor"]],
            "graph": self.nodes,
        } | ({"adapters": self.adapters} if self.adapters else {})
        metadata = {"format": "reid-engine-model", "format_version": "1", "architecture": "sample"}
        return save(self.tensors, metadata | {key: json.dumps(value) for key, value in described.items()})


def model(*sections: Callable[[Graph], object]) -> bytes:
    graph = Graph()
    for section in sections:
        section(graph)
    return graph.file()


def onnx_files() -> dict[str, bytes]:
    """The tests' graphs, which cover every operator and pattern."""
    sys.path.append(str(HERE.parent / "python/tests/engine"))
    from onnx_text import parse
    from test_onnx_fingerprints import RELEASED
    from test_onnx_spellings import CASES, FLAT

    files = {}
    for index, case in enumerate([*RELEASED.values(), *CASES.values()]):
        parsed = parse(case.nodes.replace(FLAT, " y = GlobalMaxPool(z)"), case.opset, case.shape)
        # The mutator resizes lists of numbers, but not raw bytes.
        for tensor in parsed.graph.initializer:
            values = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, values.ravel()))
        files[f"onnx/{index}"] = parsed.SerializeToString()
    return files


BOXES = {
    "plain": b"1,7,11,6,30,60,1,-1,-1,-1\n4,-1,20.6,9.25,30,60.5,1,-1,-1,-1\n",
    "titled": b'Camera 1\r\n\r\nid;frame;x;y;w;h\r\n7;1;"11,5";6;;nan\r\nid;frame;x;y;w;h\r\n8;2;1e9;-4;inf;3\r\n',
    "numpy": b"# frame id bb_left bb_top bb_width bb_height\n1.0e+00  7 11 6 30 60\n# more\n",
    "corners": b"frame_idx,width,height,x0,y0,x1,y1,conf\n0,640,480,11,6,41,66,0.9\n#N/A,640,480,1,1,2,2,\n",
    "centres": b"frame|tracker_id|bbox_cx|bbox_cy|w (px)|h (px)\n1||0.5|0.5|0.1|0.2\n",
    "utf-16": "1\t2\t3\t4\t5\t6\r".encode("utf-16"),
}


def main() -> None:
    sections = [Graph.filters, Graph.channels, Graph.modules, Graph.transformer]
    files = {f"model/{section.__name__}": model(section, Graph.heads) for section in sections}
    files["model/pooled"] = model(Graph.modules, lambda graph: graph.node("global_pool", kind="max"))
    files |= onnx_files()
    files |= {f"boxes/{name}": text for name, text in BOXES.items()}
    for kind in ["model", "onnx", "boxes", "gallery", "policy"]:
        (HERE / "seeds" / kind).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (HERE / "seeds" / name).write_bytes(content)
    for kind in ["model", "gallery", "policy"]:
        for sample in HERE.parent.glob(f"tests/samples/{kind}-v*.safetensors"):
            shutil.copy(sample, HERE / "seeds" / kind)


if __name__ == "__main__":
    main()
