"""Runs the manual's shell and Python examples, each page's in order and in a folder of its own, and checks its links.

A file that an example reads needs an entry in `stand_ins.py`. A command that cannot run needs one in NOT_RUN.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from stand_ins import NARROW, ROOT, STAND_INS

from reid_train import cli

GUIDES = [ROOT / folder / "README.md" for folder in (".", "weights", "kernels", "fuzz")]
PAGES = [*GUIDES, *sorted(ROOT.glob("docs/*.md"))]
MARKDOWN = MarkdownIt().enable("table")
NOT_CODE = {"text", "json", "toml"}
# Each of these needs the network, a GPU or Docker, or else says what runs it.
NOT_RUN = {
    r"^make (setup|test|lint)$": "`.ci/run` runs it",
    r"^cargo install ": "it downloads crates; `make test-install` runs it",
    r"^make -C bindings install-c |^export PKG_CONFIG_PATH|^cc ": "`make -C bindings test` runs it",
    r"^make -C bindings install-python": "it downloads packages; `make -C bindings test` installs the same wheel",
    r"^make (test-)?release$": "it downloads compilers",
    r"^tar .* reid-engine-|^pip install reid_engine-": "`make test-release` installs the same files",
    r"^docker ": "it needs Docker",
    r"^fuzz/run ": "it downloads the fuzzer's crates",
    r"^hf download ": "it downloads a model",
    r"\bhf:": "it downloads a model",
    r"--device cuda|--tune|--gpus 1|^python3 run\.py ": "it needs a GPU",
    r"^torchrun ": "test_training.py runs it, with two processes",
}
# The first that matches adds its flags to a command. They replace the command's own, to make it quick and offline.
QUICK = {
    r"^reid-train cfd .*--backbone": "--size 96x48 --steps 1 --people 2 --images-each 2 --device cpu",
    r"^reid-train cfd": f"--random {' '.join(NARROW)} --recipe paper --steps 1 --people 2 --images-each 2 --device cpu",
    r"^reid-train export --arch": f"--random {' '.join(NARROW)}",
    r"^reid-train vit": "--backbone vit-folder --size 32x16 --steps 2 --people 2 --device cpu",
    r"^reid-train saner": "--steps 1 --false-route-rate 0.1 --min-recall 0 --device cpu",
    r"^reid-train import transreid": "--size 64x32",
    r"^reid-train bench": "--peers eager --batch 1 --rounds 2 --threads 1 --no-footprint --device cpu",
    r"^reid-engine adapt --centre": "--few-people",
    r"^reid-engine bench(?!.*--seconds)": "--seconds 0",
}
ASSIGNMENTS = re.compile(r"(export )?(\w+=\S*\s*)+")


def commands_in(script):
    for line in re.sub(r"\\\n|(?<=\|)\n", " ", script).splitlines():
        if command := re.sub(r"(^|\s)#.*", "", line).strip():
            command = command.replace(".venv/bin/python", shlex.quote(sys.executable))
            yield re.sub(r"(target/release|\.venv/bin)/(?=reid-|hf )", "", command)


def provide_inputs(words):
    """Makes each stand-in that a word names, or names something inside, unless the command is to write it."""
    for before, word in zip(["", *words], words, strict=False):
        paths = [Path(part) for part in word.rpartition("=")[2].split(":")]
        for name in (str(named) for path in paths for named in [path, *path.parents]):
            if name in STAND_INS and not Path(name).exists() and before not in ("-o", "add"):
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                STAND_INS[name](Path(name))


class Shell:
    """Keeps variables from one command to the next. `reid-train` runs in this process, which has PyTorch loaded."""

    def __init__(self):
        self.variables = ""

    def bash(self, command):
        # A command that ends in `&` keeps its stdout open.
        run = subprocess.check_call if command.endswith("&") else subprocess.check_output
        return run(["bash", "-euo", "pipefail", "-c", self.variables + command], text=True)

    def words(self, command):
        """Those of every program in a pipeline, without redirections."""
        programs = re.split("[&;<>]", command)[0].replace("|", " ")
        return self.bash(f"printf '%s\\0' {programs}").split("\0")[:-1]

    def run(self, command):
        print("$", command)
        is_ours = command.startswith("reid-train ")
        if any(re.search(pattern, command) for pattern in NOT_RUN):
            if is_ours:
                cli.parse(self.words(command)[1:])
        elif ASSIGNMENTS.fullmatch(command):
            self.variables += command + "\n"
        else:
            command += next((f" {flags}" for pattern, flags in QUICK.items() if re.search(pattern, command)), "")
            provide_inputs(words := self.words(command))
            if is_ours:
                assert cli.main(words[1:]) == 0, command
            else:
                self.bash(command)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@each_page
def test_the_examples_run(page, tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tool.path.parent), prepend=os.pathsep)
    monkeypatch.setenv("PTXSIM_DEVICE", "none")  # a simulated GPU would take minutes
    shell = Shell()
    for block in MARKDOWN.parse(page.read_text()):
        if block.type not in ("fence", "code_block") or block.info in NOT_CODE:
            continue
        if block.info == "sh":
            for command in commands_in(block.content):
                shell.run(command)
        elif block.info == "rust":
            assert f'{page.name}")]' in (ROOT / "src/lib.rs").read_text(), "include the page there, as a doctest"
        elif block.info == "c" or "reid_engine" in block.content:
            assert page.name == "bindings.md", "`make -C bindings test` runs only that page's"
        else:
            assert block.info == "python", f"line {block.map[0] + 1}: mark it as sh, python or one of {NOT_CODE}"
            subprocess.run([sys.executable, "-c", block.content], check=True)


def links_in(page: Path) -> Iterator[str]:
    for block in MARKDOWN.parse(page.read_text()):
        for token in block.children or []:
            if target := token.attrGet("href") or token.attrGet("src"):
                yield str(target)


def anchors_in(page: Path) -> Iterator[str]:
    """Each heading's anchor, as GitHub spells it."""
    for opening, heading in pairwise(MARKDOWN.parse(page.read_text())):
        if opening.type == "heading_open":
            text = "".join(token.content for token in heading.children or [])
            yield re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")


def resolves(link: str, page: Path) -> bool:
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = page.parent / unquote(parts.path) if parts.path else page
    return target.exists() and (not parts.fragment or unquote(parts.fragment) in anchors_in(target))


@each_page
def test_every_relative_link_resolves(page: Path) -> None:
    assert [link for link in links_in(page) if not resolves(link, page)] == []


def test_a_broken_link_is_found(tmp_path: Path) -> None:
    page = tmp_path / "page.md"
    page.write_text("# The `vit` key\n\n[a](#the-vit-key) [b](page.md#gone)\n\n| ![c](gone.png) |\n|---|\n")
    assert [link for link in links_in(page) if not resolves(link, page)] == ["page.md#gone", "gone.png"]


def test_the_readme_links_to_every_page() -> None:
    linked = {ROOT / urlsplit(link).path for link in links_in(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()
