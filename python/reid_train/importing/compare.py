"""Compares the engine with the literal forward pass, and finds the layer at which they part."""

from bisect import bisect_left
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ..engine import embed_on_cpu
from ..images import save_as_png
from ..schema import SOURCE_FIELDS, ClassToken, Embedding, GlobalPool, Json
from .convert import Converted

TOKEN_OPS = ("tokens", "linear", "layer_norm", "attention", "class_token", "select")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for inner in value.values():
            yield from _strings(inner)


def _sources(node: Json) -> list[str]:
    return [node[field] for field in SOURCE_FIELDS if node.get(field, "image") != "image"]


class Comparison:
    def __init__(self, engine: str, converted: Converted, scratch: Path) -> None:
        self.engine, self.converted, self.scratch = engine, converted, scratch
        self.pictures = save_as_png(converted.pixels, scratch)

    def distance(self, model: Path, node: str = "embedding") -> float:
        """The largest between the model's embeddings and the literal pass's values at `node`, as unit vectors."""
        computed = torch.from_numpy(embed_on_cpu(self.engine, model, self.pictures))
        return float((computed - functional.normalize(self.converted.probes[node])).norm(dim=1).max())

    def _leading_to(self, name: str) -> list[Json]:
        """The node, after those that it depends on."""
        needed, nodes = {name}, []
        for node in reversed(self.converted.writer.nodes):
            if node["name"] in needed:
                needed.update(_sources(node))
                nodes.append(node)
        return nodes[::-1]

    def _distance_at(self, name: str) -> float:
        """Runs the graph as far as a node, and embeds that node's mean pixel, or its class token."""
        writer = copy(self.converted.writer)
        writer.nodes = self._leading_to(name)
        named = {text for node in writer.nodes for text in _strings(node | {"name": None})}
        writer.tensors = {key: value for key, value in writer.tensors.items() if key in named}
        probe = ClassToken() if writer.nodes[-1]["op"] in TOKEN_OPS else GlobalPool("mean")
        writer.add("embedding", writer.add("probe", name, probe), Embedding())
        writer.save(model := self.scratch / "prefix.safetensors", "prefix", self.converted.form, self.converted.cameras)
        return self.distance(model, name)

    def first_difference(self, bound: float) -> Json:
        """A node that differs although its inputs agree, given that the embedding differs."""
        distances: dict[str, float] = {}

        def differs(node: Json) -> bool:
            if (name := node["name"]) not in distances:
                distances[name] = self._distance_at(name)
            return distances[name] > bound

        suspects = self.converted.writer.nodes
        while True:
            # A branch beside the faulty one agrees, so one bisection can stop too late.
            node = suspects[bisect_left(suspects, True, hi=len(suspects) - 1, key=differs)]
            inputs = (self._leading_to(source) for source in _sources(node))
            if not (suspects := next((nodes for nodes in inputs if differs(nodes[-1])), [])):
                return node
