"""The Python example in docs/bindings.md."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]


def test_the_example_runs(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cfd-r50.safetensors").symlink_to(ROOT / "weights/starter.safetensors")
    names = {"pixels": scene[0], "boxes": scene[1], "track_ids": [7, 9]}
    for block in MarkdownIt().parse((ROOT / "docs/bindings.md").read_text()):
        if block.info == "python":
            exec(block.content, names)
    assert names["best"].source == "track 7" and names["features"].shape == (2, 512)
