"""`forget`, and `--forget` in `embed`, `search` and `eval`, with a CFD model that needs no training for it."""

import json

import numpy as np
import pytest
from safetensors import safe_open

from reid_train.figures import draw_market_layout
from reid_train.metrics import score


@pytest.fixture
def forget(tool, model):
    def run(action, *arguments, **options):
        flags = ["-m", model, "--device", "cpu"] if action in ("add", "calibrate") else []
        return tool.run("forget", action, *arguments, *flags, **options)

    return run


def test_from_enrolment_to_purge(tool, model, forget, figures, tmp_path):
    policy, gallery = tmp_path / "policy.safetensors", tmp_path / "gallery.safetensors"
    common, sources = ["-m", model, "--device", "cpu"], [str(figure) for figure in figures]

    def search(query, *flags):
        return tool.json("search", gallery, query, *common, *flags)

    tool.run("embed", *figures, *common, "-o", gallery)
    rows = tool.embed(model, *figures)
    best = np.argsort(-rows @ rows[2])[:3]
    matches = search(figures[2], "--top", 3)["matches"]
    assert [match["source"] for match in matches] == [sources[row] for row in best]
    assert [match["similarity"] for match in matches] == pytest.approx(rows[best] @ rows[2], abs=1e-5)

    assert "cannot be used until" in forget("add", policy, "Ann", figures[2], "--one-mean").stderr
    assert "no threshold" in tool.run("embed", figures[0], *common, "--forget", policy, status=2).stderr
    report = json.loads(forget("calibrate", policy, *figures[3:], "--false-route-rate", 0.34, "--json").stdout)
    assert report["threshold"] == pytest.approx(np.median(rows[3:] @ rows[2]), abs=1e-5) and report["false_routes"] == 1
    forget("calibrate", policy, "--threshold", 0.99)
    forget("add", policy, "Bob", figures[4])
    listed = tool.json("forget", "list", policy)
    assert (listed["revision"], [person["name"] for person in listed["people"]]) == (4, ["Ann", "Bob"])

    result = tool.run("embed", *figures, *common, "--forget", policy)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [record.get("suppressed", False) for record in records] == [False, False, True, False, True, False]
    assert records[2] == {"source": sources[2], "suppressed": True} and "Ann" not in result.stdout + result.stderr
    tool.run("embed", *figures, *common, "--forget", policy, "-o", tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), rows[[0, 1, 3, 5]])

    assert search(figures[2], "--forget", policy) == {"source": sources[2], "suppressed": True}
    kept = {sources[row] for row in (0, 1, 3, 5)}
    assert {match["source"] for match in search(figures[0], "--forget", policy)["matches"]} == kept
    forget("remove", policy, "Bob")
    assert "dropped 1 of 6 rows" in forget("purge", policy, gallery).stderr
    assert {match["source"] for match in search(figures[0])["matches"]} == kept | {sources[4]}
    with safe_open(gallery, "np") as stored, safe_open(policy, "np") as people:
        assert stored.metadata()["policy_revision"] == "5"
        assert np.allclose(people.get_tensor("prototypes"), rows[2:3], atol=1e-6)


def test_the_papers_threshold_is_warned_of_and_purges_only_by_force(tool, model, forget, figures, tmp_path):
    policy, gallery = tmp_path / "the policy", tmp_path / "gallery.safetensors"
    common, danger = ["-m", model, "--device", "cpu"], "neither calibrated nor chosen"
    tool.run("embed", *figures, *common, "-o", gallery)
    rows = tool.embed(model, *figures)
    pair = np.unravel_index(np.argmin(rows @ rows.T), (6, 6))
    for index in pair:
        forget("add", policy, index, figures[index])
    caught = int(((rows @ rows[list(pair)].T).max(1) > rows[pair[0]] @ rows[pair[1]]).sum())
    assert danger in tool.run("embed", figures[0], *common, "--forget", policy).stderr

    before = gallery.read_bytes()
    refusal = forget("purge", policy, gallery, status=2).stderr
    assert danger in refusal and f"calibrate -- '{policy}'" in refusal and f"--force to drop {caught} of 6" in refusal
    for flags in [[], ["--force"]]:
        result = forget("purge", policy, gallery, "--dry-run", "--json", *flags)
        found = json.loads(result.stdout)
        assert (found["dropped"], len(found["removed"]), found["rows"]) == (caught, caught, 6)
        assert "would drop" in result.stderr
    assert gallery.read_bytes() == before and caught > 2

    assert f"dropped {caught} of 6 rows" in forget("purge", policy, gallery, "--force").stderr
    with safe_open(gallery, "np") as stored:
        assert stored.get_slice("embeddings").get_shape()[0] == 6 - caught
    forget("calibrate", policy, *figures, "--false-route-rate", 0.5)
    assert danger not in forget("purge", policy, gallery).stderr
    assert danger not in tool.run("embed", figures[0], *common, "--forget", policy).stderr


def test_it_never_fails_open(tool, model, export, forget, figures, tmp_path):
    policy, gallery = tmp_path / "policy", tmp_path / "gallery.safetensors"
    forget("add", policy, "Ann", figures[0], "--threshold", 0.9)
    tool.run("embed", *figures, "-m", model, "--device", "cpu", "-o", gallery)
    (tmp_path / "cut").write_bytes(policy.read_bytes()[:-1])
    cases = [
        ("missing", model, "No such file"),
        ("cut", model, "not a whole"),
        ("policy", export("--seed", "1"), "another model"),
    ]
    for name, used, message in cases:
        for command in [["embed", figures[0]], ["search", gallery, figures[0]], ["eval", figures[0].parent]]:
            result = tool.run(*command, "-m", used, "--forget", tmp_path / name, status=2)
            assert result.stdout == "" and f"{name}: " in result.stderr and message in result.stderr
    before = policy.read_bytes()
    assert "nobody was enrolled" in forget("add", policy, "Bob", figures[1], tmp_path / "cut", status=2).stderr
    assert "nobody in the policy" in forget("remove", policy, "Bob", status=2).stderr
    assert policy.read_bytes() == before


def test_eval_measures_forgetting(tool, model, forget, tmp_path):
    draw_market_layout(tmp_path / "set", people=12, images_each=8, seed=1)
    queries, gallery = (sorted((tmp_path / "set" / part).iterdir()) for part in ("query", "bounding_box_test"))
    forgotten, enrolled = [path.name[:4] for path in queries[:4]], []
    for person in forgotten:
        enrolled.append([path for path in gallery if path.name.startswith(person)][:3])
        forget("add", tmp_path / "policy", person, *enrolled[-1], "--threshold", 0.6, "--one-mean")
    found = tool.json("eval", tmp_path / "set", "-m", model, "--device", "cpu", "--forget", tmp_path / "policy")

    paths = queries + [path for path in gallery if not any(path in own for own in enrolled)]
    rows, people = tool.embed(model, *paths), np.array([path.name[:4] for path in paths])
    cameras, is_query = np.array([path.name[6] for path in paths]), np.arange(len(paths)) < len(queries)
    means = np.array([tool.embed(model, *own).mean(0) for own in enrolled])
    matched = (rows @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T).max(1) > 0.6
    is_forgotten = np.isin(people, forgotten)

    def rank1(group, present):
        def hit(query):
            candidates = np.flatnonzero(~is_query & present & ((people != people[query]) | (cameras != cameras[query])))
            return present[query] and people[candidates[np.argmax(rows[candidates] @ rows[query])]] == people[query]

        return 100 * np.mean([hit(query) for query in np.flatnonzero(is_query & group)])

    everyone = np.ones(len(paths), bool)
    fall, others = rank1(is_forgotten, everyone) - rank1(is_forgotten, ~matched), rank1(~is_forgotten, ~matched)
    assert fall > 0 and 0 < matched[is_forgotten].mean() < 1
    assert found["forgetting"] == pytest.approx(
        {
            "rank1_forgotten_before": rank1(is_forgotten, everyone),
            "rank1_forgotten": rank1(is_forgotten, ~matched),
            "rank1_others_before": rank1(~is_forgotten, everyone),
            "rank1_others": others,
            "H": 2 * fall * others / (fall + others),
            "false_routes": 100 * matched[~is_forgotten].mean(),
            "misses": 100 * (1 - matched[is_forgotten].mean()),
        }
    )
    sides = [
        (rows[side & ~matched], people[side & ~matched], cameras[side & ~matched]) for side in (is_query, ~is_query)
    ]
    assert found["mAP"] == pytest.approx(score(*sides[0], *sides[1])["mAP"])
