"""The Rust modules import one way."""

import re
from graphlib import TopologicalSorter

import pytest
from stand_ins import ROOT

ONLY_FOR_TESTS = {"tests", "random", "properties"}


def imports_in(folder):
    """For each module or file directly in `folder`, the others that it names."""
    imports = {}
    for path in folder.rglob("*.rs"):
        module, *inner = path.relative_to(folder).with_suffix("").parts
        if module not in ("bin", "lib", "main") and ONLY_FOR_TESTS.isdisjoint(inner):
            code = re.sub(r"//.*", "", path.read_text().partition("#[cfg(test)]\nmod tests {")[0])
            named = " ".join(re.findall(r"crate::(\w+|\{[^}]*\})", code))
            imports.setdefault(module, set()).update(set(re.findall(r"\w+", named)) - {module})
    return imports


@pytest.mark.parametrize(
    ("folder", "low", "high"), [("src", "model", "engine"), ("src/bin/reid-engine", "inputs", "outputs")]
)
def test_no_modules_import_each_other(folder, low, high):
    order = list(TopologicalSorter(imports_in(ROOT / folder)).static_order())
    assert order.index(low) < order.index(high)
