"""An operator's request to forget someone, and the ways in which it could fail open. The model is the starter."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from scenes import cast, film, names_in, needs_ffmpeg
from test_archive import rows_in
from test_boxes import Page
from test_centre import version_of

from reid_train.figures import draw_people

CPU = ("--device", "cpu")
# The first person's tracks are 1 and 4. Each track shows two views by turns.
VISITS = [(0, 1, 0, range(1, 13)), (1, 2, 2, range(1, 9)), (2, 3, 3, range(5, 19)), (0, 4, 1, range(15, 19))]


@pytest.fixture(scope="module")
def pristine(tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("request")
    film(folder, VISITS)
    (folder / "archive").mkdir()
    tool.run("embed", "frames", "--boxes", "boxes.txt", "-o", "archive/clip.safetensors", *CPU, cwd=folder)
    for person, views in enumerate(cast()):
        (folder / f"person{person}").mkdir()
        for view, picture in enumerate(views):
            picture.save(folder / f"person{person}/{view}.png")
    return folder


@pytest.fixture
def forget(tool, pristine, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pristine, tmp_path / "request"))

    def run(action, *arguments, status=0):
        runs_a_model = action in ("add", "calibrate", "migrate")
        return tool.run("forget", action, "policy", *arguments, *CPU * runs_a_model, status=status)

    return run


@pytest.fixture
def suppressed(tool, forget):
    def run(*arguments, policy="policy"):
        lines = tool.run("embed", *arguments, "--forget", policy, *CPU).stdout.splitlines()
        return [record.get("id", record["source"]) for record in map(json.loads, lines) if "suppressed" in record]

    return run


def listing(forget):
    return json.loads(forget("list", "--json").stdout)


def test_every_enrolled_picture_is_matched_unless_one_mean_is_asked_for(forget, suppressed):
    # Two outfits, whose mean is like neither.
    pictures = ["person0/0.png", "person1/0.png"]
    forget("add", "them", *pictures, "--threshold", 0.9)
    assert suppressed(*pictures, "person2/0.png") == pictures and version_of("policy") == "2"
    Path("policy").unlink()
    forget("add", "them", *pictures, "--threshold", 0.9, "--one-mean")
    assert suppressed(*pictures) == [] and version_of("policy") == "1"
    forget("upgrade")
    assert suppressed(*pictures, "person2/0.png") == pictures


def test_a_track_goes_whole(tool, forget, suppressed):
    forget("add", "them", "person0/0.png", "--threshold", 0.99)
    boxes = ["frames", "--boxes", "boxes.txt"]
    assert sorted(suppressed(*boxes, "--save-crops", "crops")) == [1] * 12 + [4] * 4
    assert {name.split("_")[1] for name in names_in("crops")} == {"id2", "id3"}
    # The fifth match is in the tenth frame.
    assert suppressed(*boxes, "--live").count(1) == 5 + 2
    rows = Path("boxes.txt").read_text().splitlines(keepends=True)
    Path("loose.txt").write_text("".join(f"{row.split(',')[0]},-1,{row.split(',', 2)[2]}" for row in rows))
    assert len(suppressed("frames", "--boxes", "loose.txt")) == 8
    assert json.loads(forget("purge", "archive", "--json").stdout)["dropped"] == 16

    Path("policy").unlink()
    forget("add", "them", "person0/0.png", "--threshold", 0.99, "--one-mean")
    assert sorted(suppressed(*boxes)) == [1] * 6 + [4] * 2


def test_adding_a_person_never_raises_anothers_threshold(forget, suppressed):
    forget("add", "first", "person0/0.png")
    forget("add", "second", "person1/0.png")
    low, caught = listing(forget)["threshold"], suppressed("person0")
    forget("add", "second again", "person1/1.png")
    assert listing(forget)["threshold"] == low and suppressed("person0") == caught and len(caught) == 4
    forget("calibrate", "--threshold", 0.7)
    forget("add", "third", "person2/0.png", "--threshold", 0.995)
    assert suppressed("person0") == caught and suppressed("person2") == ["person2/0.png"]
    assert [round(person["threshold"], 3) for person in listing(forget)["people"]] == [0.7, 0.7, 0.7, 0.995]
    assert json.loads(forget("purge", "archive", "--json").stdout)["dropped"] == 38

    forget("remove", "second again")
    forget("add", "fourth", "person3/0.png", "--paper-threshold")
    assert low <= listing(forget)["threshold"] < 0.7


def test_low_recall_is_a_warning_unless_a_least_recall_is_given(forget, suppressed):
    flags = ["them", "person0/0.png", "person1/0.png", "person2/0.png", "--threshold", 0.9]
    assert "refused" in forget("add", *flags, "--min-recall", 0.5, status=2).stderr and not Path("policy").exists()
    warning = forget("add", *flags).stderr
    assert "only 0% of the pictures" in warning and "more pictures" in warning
    assert suppressed("person0/0.png") == ["person0/0.png"]


def test_a_running_embed_does_not_write_back_someone_who_was_purged(tool, forget):
    forget("add", "someone", "person7/0.png", "--threshold", 0.99)
    command = [tool.path, "embed", "frames", "--boxes", "-", "--live", "--forget", "policy", *CPU, "--log", "json"]
    command += ["--log-interval", "10ms", "-o", "archive/clip.safetensors"]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as running:
        print(Path("boxes.txt").read_text(), file=running.stdin, flush=True)
        while json.loads(running.stderr.readline()).get("embedded") != 38:
            pass
        forget("add", "them", "person0/0.png")
        assert "dropped 16 of 38" in forget("purge", "archive").stderr
        running.communicate()
    assert running.returncode == 0
    assert {row["source"].split("&")[1] for row in rows_in(tool, "archive")} == {"id=2", "id=3"}


@needs_ffmpeg
def test_a_recording_is_judged_by_the_policy_as_it_is_at_the_end(tool, forget):
    forget("add", "someone", "person7/0.png", "--threshold", 0.99)
    raw = ["ffmpeg", "-v", "error", "-i", "frames/%04d.png", "-f", "image2pipe", "-c:v", "ppm", "-"]
    frames = subprocess.check_output(raw)
    command = [
        tool.path,
        "embed",
        "-",
        "--boxes",
        "boxes.txt",
        "--batch=1",
        "--forget",
        "policy",
        "-o",
        "rows.npy",
        *CPU,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as running:
        # A pipe holds less than a frame, so nearly all have been read when this returns.
        running.stdin.write(frames[:-1000]), running.stdin.flush()
        forget("add", "them", "person0/0.png")
        running.communicate(frames[-1000:])
    assert {row.split(",")[3] for row in Path("rows.csv").read_text().splitlines()[1:]} == {"2", "3"}


def test_a_live_run_follows_the_policy_both_ways(tool, forget):
    forget("add", "someone", "person7/0.png", "--threshold", 0.99)
    command = [tool.path, "embed", "frames", "--boxes", "-", "--live", "--forget", "policy", *CPU]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as running:

        def is_suppressed(frame):
            print(f"{frame},-1,{frame + 1},9,64,128\n", file=running.stdin, flush=True)
            return "suppressed" in json.loads(running.stdout.readline())

        assert not is_suppressed(2)
        forget("add", "them", "person0/0.png")
        assert is_suppressed(4)
        forget("remove", "them")
        assert not is_suppressed(6)
        Path("policy").unlink()
        output, errors = running.communicate("8,-1,9,9,64,128\n")
    assert (running.returncode, output) == (1, "") and "policy: No such file" in errors


def test_a_policy_covers_its_models_domains_and_refuses_later_ones(tool, forget, suppressed):
    def adapt(name, crops, model):
        tool.run("adapt", *crops, "--name", name, "-o", "site.safetensors", *model, *CPU)

    site, others = ["-m", "site.safetensors"], [f"person{person}" for person in range(4, 8)]
    adapt("gate", others, [])
    forget("add", "them", "person0/0.png", "--threshold", 0.9999, "--keep-pictures", *site)
    for domain in ([], ["--domain", "gate"], ["--domain", "cuhk03"]):
        assert suppressed("person0/0.png", *site, *domain) == ["person0/0.png"]

    adapt("yard", others[:1] * 4, site)
    in_yard = ["person0/0.png", *site, "--domain", "yard"]
    assert "forget migrate" in tool.run("embed", *in_yard, "--forget", "policy", status=2).stderr
    forget("migrate", *site)
    assert suppressed(*in_yard) == ["person0/0.png"] and listing(forget)["revision"] == 2

    Path("site.safetensors").unlink(), adapt("gate", others[:1] * 4, [])
    in_gate = ["embed", "person0/0.png", *site, "--domain", "gate", "--forget", "policy", *CPU]
    assert "as it is now" in tool.run(*in_gate, status=2).stderr
    Path("policy").unlink(), forget("add", "them", "person0/0.png", "--threshold", 0.9, "--one-mean")
    assert "does not say which domain" in tool.run(*in_gate).stderr


def test_kept_pictures_are_private_and_enrol_people_for_a_new_model(tool, forget, suppressed, model):
    assert "will need these pictures again" in forget("add", "first", "person0", "--threshold", 0.8).stderr
    forget("add", "second", "person1", "--keep-pictures")
    assert "forget migrate" in tool.run("embed", "person0", "-m", model, "--forget", "policy", status=2).stderr
    migrate = ["migrate", "-m", model, "--threshold", 0.9999]
    assert "give -o" in forget(*migrate, status=2).stderr
    assert '["first"]' in forget(*migrate, "-o", "new", status=2).stderr and not Path("new").exists()

    forget("remove", "first"), forget("add", "first", "person0/0.png", "--keep-pictures")
    shutil.move("person0", "gone")
    forget(*migrate, "-o", "new")
    assert suppressed("gone", "-m", model, policy="new") == ["gone/0.png"]
    kept = list(Path("new.pictures").rglob("*"))
    assert len(kept) == 2 + 2 + 5 and all(path.stat().st_mode & 0o077 == 0 for path in kept)
    forget("remove", "second")
    assert len(list(Path("policy.pictures").rglob("*.png"))) == 1


def test_calibrate_says_how_little_a_few_pictures_show(forget):
    for index, [picture] in enumerate(draw_people(20, 1, seed=4)):
        picture.save(f"person7/other{index}.png")
    forget("add", "them", "person0")
    printed = forget("calibrate", "person7", "--false-route-rate", 0.05).stdout
    assert "0 of 4 enrolled pictures" in printed and "at most 40% of pictures like them" in printed


@pytest.mark.parametrize("site", [["archive"], ["frames", "--boxes", "boxes.txt"]])
def test_calibrate_takes_a_site_that_the_person_is_in(forget, site):
    forget("add", "them", "person0/1.png", "person0/2.png")
    found = json.loads(forget("calibrate", *site, "--false-route-rate", 0.05, "--json").stdout)
    assert (found["retained_images"], found["false_routes"], found["site_rows_matched"]) == (22, 0, 16)

    preview = forget("purge", "archive", "--dry-run", "--html", "page.html", "--json")
    assert len(Page(Path("page.html")).pictures) == 16 and "Track 4 · 4 rows" in Path("page.html").read_text()
    assert forget("purge", "archive", "--json").stdout == preview.stdout
    first = {"source": "frames/0001.png#frame=1&id=1&box=2,9,64,128", "track": 1, "gallery": "archive/clip.safetensors"}
    removed = json.loads(preview.stdout)["removed"]
    assert removed[0] == first and {row["track"] for row in removed} == {1, 4}
    assert json.loads(forget("purge", "archive", "--dry-run", "--json").stdout)["dropped"] == 0


def test_a_models_own_threshold_makes_a_policy_usable_at_once(tool, forget, model):
    areas = [(30 * column + 1, 70 * row + 1) for column in range(13) for row in range(2)]
    Path("crowd.txt").write_text("".join(f"{frame},-1,{x},{y},27,69\n" for frame in range(1, 5) for x, y in areas))
    site = ["frames", "--boxes", "crowd.txt", "--name", "gate", "--few-people", "-o", "site.safetensors"]
    tool.run("adapt", "--centre", *site, "-m", model, *CPU)
    assert "until" not in forget("add", "them", "person0", "-m", "site.safetensors").stderr
    [camera] = tool.json("info", "site.safetensors")["cameras"]
    assert listing(forget)["threshold"] == pytest.approx(camera["uncentred_threshold"])


def test_add_takes_a_box_or_a_track(tool, forget, suppressed):
    forget("add", "by box", "frames/0002.png", "--box", "3,9,64,128", "--threshold", 0.9999)
    assert suppressed("person0") == ["person0/0.png"]
    forget("calibrate", "--threshold", 0.9)
    forget("add", "by track", "--gallery", "archive", "--track", 2)
    assert "person1/3.png" in suppressed("person1") and listing(forget)["people"][1]["images"] == 8
    assert "no track 9" in forget("add", "x", "--gallery", "archive", "--track", 9, status=2).stderr
    shutil.copy("archive/clip.safetensors", "archive/twin.safetensors")
    assert "several clips" in forget("add", "x", "--gallery", "archive", "--track", 3, status=2).stderr
    shutil.rmtree("frames")
    assert "stored rows" in forget("add", "x", "--gallery", "archive/clip.safetensors", "--track", 3).stderr
    assert "person2/0.png" in suppressed("person2")


def test_slips_in_names_are_noticed(forget):
    assert "which is an input" in forget("add", "person0/0.png", "person0/1.png", status=2).stderr
    forget("add", "Case 17", "person0", "--threshold", 0.8)
    forget("add", "person1", "person1")
    assert '"Case 17"' in forget("add", "case  17 ", "person0", status=2).stderr
    forget("add", "Case 1 7", "person2", "--exact-name")
    assert len(listing(forget)["people"]) == 3
