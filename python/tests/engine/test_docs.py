"""Runs the manual's shell and Python examples, each page's in order and in a folder of its own.

A file that an example reads needs an entry in `stand_ins.py`. A command that cannot run needs one in NOT_RUN.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from stand_ins import NARROW, ROOT, STAND_INS

from reid_train import cli

PAGES = [ROOT / "README.md", ROOT / "weights/README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_CODE = {"text", "json", "toml"}
NOT_RUN = {
    r"^(make|cargo|rustup|git clone|cd|sudo) ": "it builds or installs the project, as CI and `make test-install` do",
    r"^(\S*pip|apt-get|curl|wget) ": "it installs or downloads something",
    r"--device cuda|--tune": "it needs a GPU",
    r"^(cc |export PKG_CONFIG_PATH)": "it needs the C library, so bindings/c/tests/run runs it",
    r"\bhf:": "it downloads a model; test_hub.py has a stand-in for the hub",
    r"^reid-train bench": "compiling the peers takes minutes; test_bench.py runs it on less",
    r"^torchrun ": "four more copies of PyTorch; test_training.py starts two",
    r"run\.py ": "it needs a GPU and compute-sanitizer",
    r"ray_embed\.py": "it needs Ray and a GPU",
}
# The first that matches adds its flags to a command. They replace the command's own, to make it quick and offline.
QUICK = {
    r"^reid-train cfd .*--backbone": "--size 96x48 --steps 1 --people 2 --images-each 2 --device cpu",
    r"^reid-train cfd": f"--random {' '.join(NARROW)} --recipe paper --steps 1 --people 2 --images-each 2 --device cpu",
    r"^reid-train export --arch": f"--random {' '.join(NARROW)}",
    r"^reid-train vit": "--backbone vit-folder --size 32x16 --steps 2 --people 2 --device cpu",
    r"^reid-train saner": "--steps 1 --false-route-rate 0.1 --min-recall 0 --device cpu",
    r"^reid-engine adapt --centre": "--few-people",
    r"^reid-engine bench(?!.*--seconds)": "--seconds 0",
}
ASSIGNMENTS = re.compile(r"(export )?(\w+=\S*\s*)+")


def commands_in(script):
    for line in script.replace("\\\n", " ").splitlines():
        if command := re.sub(r"(^|\s)#.*", "", line).strip():
            yield re.sub(r"(target/release|\.venv/bin)/(?=reid-)", "", command)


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
        return self.bash(f"printf '%s\\0' {re.split('[|&;<>]', command)[0]}").split("\0")[:-1]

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


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_examples_run(page, tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tool.path.parent), prepend=os.pathsep)
    monkeypatch.setenv("PTXSIM_DEVICE", "none")  # a simulated GPU would take minutes
    shell = Shell()
    for block in MarkdownIt().parse(page.read_text()):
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
