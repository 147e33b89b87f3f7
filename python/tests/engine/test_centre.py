"""`adapt --centre`, and how centred embeddings are kept apart from plain ones."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from scenes import film

from reid_train.figures import draw_market_layout, draw_people

STARTER = Path(__file__).parents[3] / "weights/starter.safetensors"


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def version_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()["format_version"]


@pytest.fixture(scope="module")
def site(tool, export, tmp_path_factory):
    """A network with no statistics to adapt, and a copy that centres Market's three drawn cameras."""
    folder, plain = tmp_path_factory.mktemp("site"), export("--stages", "none")
    draw_market_layout(folder / "market", people=18, images_each=3, seed=3)
    for camera in "123":
        crops = sorted((folder / "market/bounding_box_train").glob(f"*_c{camera}*"))
        source = plain if camera == "1" else folder / "site.safetensors"
        flags = ["--name", camera, "--few-people", "--device", "cpu", "-m", source, "-o", folder / "site.safetensors"]
        tool.run("adapt", "--centre", *crops, *flags)
    return plain, folder / "site.safetensors", folder / "market"


def test_the_cameras_mean_is_subtracted(tool, site, figures, device):
    plain, centred, market = site
    mean = tool.embed(plain, *sorted((market / "bounding_box_train").glob("*_c2*"))).mean(axis=0)
    before = tool.embed(plain, *figures, device=device)
    after = tool.embed(centred, *figures, "--domain", "2", device=device)
    assert np.abs(after - unit(before - mean)).max() < 1e-4 < 0.1 < np.abs(after - before).max()
    assert np.array_equal(tool.embed(centred, *figures, device=device), before)


def test_the_model_is_version_2_with_the_same_fingerprint(tool, site):
    plain, centred, market = site
    before, after = tool.json("info", plain), tool.json("info", centred)
    assert after["fingerprint"] == before["fingerprint"] and (version_of(plain), version_of(centred)) == ("1", "2")
    assert [(camera["name"], camera["threshold"]) for camera in after["cameras"]] == [(name, None) for name in "123"]
    flags = ["--name", "4", "-m", plain, "--device", "cpu", "-o", centred]
    assert "cameras that the new model would lack" in tool.run("adapt", "--centre", market, *flags, status=2).stderr
    assert "adapt --centre" in tool.run("adapt", market, *flags[:-1], market / "new", status=2).stderr


def test_centred_and_plain_rows_are_never_compared(tool, site, figures, tmp_path):
    plain, centred, market = site
    common = ["-m", centred, "--device", "cpu"]
    tool.run("embed", *figures, *common, "-o", tmp_path / "plain.safetensors")
    tool.run("embed", *figures, *common, "--domain", "1", "-o", tmp_path / "centred.safetensors")
    assert [version_of(tmp_path / f"{name}.safetensors") for name in ("plain", "centred")] == ["1", "2"]

    def search(gallery, *flags, status=0):
        return tool.run("search", tmp_path / f"{gallery}.safetensors", figures[2], *flags, "--json", status=status)

    for result in (search("plain", *common), search("centred", *common, "--domain", "1")):
        assert json.loads(result.stdout)["matches"][0]["similarity"] == pytest.approx(1, abs=1e-5)
    search("centred", *common, "--domain", "3")
    assert "its rows are not centred" in search("plain", *common, "--domain", "1", status=2).stderr
    assert "its rows are centred" in search("centred", *common, status=2).stderr
    assert "its rows are centred" in search("centred", "-m", plain, status=2).stderr
    assert "cannot be compared" in tool.run("eval", market, *common, "--query-domain", "1", status=2).stderr
    cameras = [f"{name}={film(tmp_path / name, [(0, 1, 0, range(1, 2))])}" for name in ("1", "gate")]
    assert "cannot be compared" in tool.run("identify", *cameras, *common, status=2).stderr


def test_forgetting_judges_the_embedding_as_it_was(tool, site, figures, tmp_path, device):
    plain, centred, _ = site
    rows = tool.embed(plain, *figures)
    scores = np.sort(rows @ rows[0])
    threshold, wanted = scores[-4:-2].mean(), rows @ rows[0] > scores[-4:-2].mean()
    policy, gallery = tmp_path / "policy.safetensors", tmp_path / "gallery.safetensors"
    common = ["-m", centred, "--domain", "2", "--device", "cpu"]
    tool.run("forget", "add", policy, "them", figures[0], "--threshold", threshold, *common)
    for model, flags in ((plain, []), (centred, ["--domain", "1"])):
        records = tool.records(model, *figures, *flags, "--forget", policy, device=device)
        assert [record.get("suppressed", False) for record in records] == list(wanted)

    tool.run("embed", *figures, *common, "-o", gallery)
    search = ["search", gallery, figures[wanted.argmin()], *common]
    hidden = tool.json(*search, "--forget", policy)
    assert tool.json("forget", "purge", policy, gallery)["dropped"] == 3
    assert tool.json(*search) == hidden and version_of(gallery) == "2"
    assert {match["source"] for match in hidden["matches"]} == set(map(str, np.array(figures)[~wanted]))


def test_eval_takes_each_pictures_domain_from_its_camera(tool, site, tmp_path):
    _, centred, market = site
    parts = [sorted((market / part).iterdir()) for part in ("query", "bounding_box_test")]
    rows = {}
    for camera in "123":
        own = [path for part in parts for path in part if path.name[6] == camera]
        rows |= zip(own, tool.embed(centred, *own, "--domain", camera), strict=True)
    precisions = []
    for query in parts[0]:
        others = [path for path in parts[1] if path.name[:7] != query.name[:7]]
        ranked = sorted(others, key=lambda path: -rows[path] @ rows[query])
        ranks = [rank for rank, path in enumerate(ranked, 1) if path.name[:4] == query.name[:4]]
        precisions.append(np.mean([found / rank for found, rank in enumerate(ranks, 1)]))
    common = ["-m", centred, "--device", "cpu"]
    found = tool.json("eval", market, "--camera-domains", *common)["mAP"]
    assert found == pytest.approx(100 * np.mean(precisions)) != tool.json("eval", market, *common)["mAP"]
    assert 'no domain "c1"' in tool.run("eval", market, "--camera-domains=c{}", *common, status=2).stderr
    (tmp_path / "list.csv").write_text("path,person\n" + "".join(f"{path},{path.name[:4]}\n" for path in parts[1]))
    assert "no cameras" in tool.run("eval", tmp_path / "list.csv", "--camera-domains", *common, status=2).stderr


def test_crops_of_too_few_people_are_refused(tool, tmp_path):
    for name, people in {"one": draw_people(1, 20, seed=1), "many": draw_people(20, 1, seed=1)}.items():
        (tmp_path / name).mkdir()
        for index, view in enumerate(view for views in people for view in views):
            view.save(tmp_path / f"{name}/{index}.png")

    def adapt(*crops, status):
        flags = ["--centre", "--name", "gate", "--device", "cpu", "-m", STARTER, "-o", "site.safetensors"]
        return tool.run("adapt", *crops, *flags, cwd=tmp_path, status=status).stderr

    assert "too few different people" in adapt("one", status=2)
    assert "nearly one embedding" in adapt(*["one/0.png"] * 20, "--few-people", status=2)
    assert "at least 16 crops" in adapt("many/0.png", status=2) and not (tmp_path / "site.safetensors").exists()
    assert "no match threshold is stored" in adapt("many", status=0)


def test_a_video_gives_the_threshold_that_identify_then_uses(tool, model, tmp_path):
    film(tmp_path, [(person, person, person, range(1, 5)) for person in range(4)])
    # Two rows of boxes that lie apart, each of which overlaps a twin.
    areas = [(30 * column + shift, 70 * row + 1) for column in range(13) for row in range(2) for shift in (1, 3)]
    (tmp_path / "det.txt").write_text("".join(f"{frame},-1,{x},{y},27,69\n" for frame in (1, 2) for x, y in areas))
    boxes = [tmp_path / "frames", "--boxes", tmp_path / "det.txt"]
    flags = ["--name", "gate", "--few-people", "--device", "cpu", "-m", model, "-o", tmp_path / "site.safetensors"]
    tool.run("adapt", "--centre", *boxes, *flags)

    [camera] = tool.json("info", tmp_path / "site.safetensors")["cameras"]
    rows, place = tool.embed(model, *boxes), np.arange(len(areas)) // 2
    for key, rows_as_compared in {"uncentred_threshold": rows, "threshold": unit(rows - rows.mean(axis=0))}.items():
        scores = np.concatenate([(frame @ frame.T)[place[:, None] < place] for frame in np.split(rows_as_compared, 2)])
        assert camera[key] == pytest.approx(np.sort(scores)[-1 - len(scores) // 1000], abs=2e-4)
    run = ["identify", f"gate={tmp_path}/frames:{tmp_path}/boxes.txt", "--device", "cpu", "-m"]
    assert "threshold" not in tool.run(*run, tmp_path / "site.safetensors").stderr
    assert "threshold" in tool.run(*run, model).stderr
