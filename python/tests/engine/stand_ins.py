"""Small drawn files that stand in for those that the manual's examples name."""

import json
import shutil
import subprocess
from functools import cache, partial
from pathlib import Path

import torch
from foreign import BICUBIC, fast_reid, hugging_face_names, network_of, settled, timm_vit
from safetensors.torch import save_file

from reid_train import cli
from reid_train.figures import draw_market_layout, draw_people
from reid_train.network import CfdNetwork
from reid_train.variant import Variant

ROOT = Path(__file__).parents[3]
NARROW = ["--arch", "cfd-r18", "--width", "8", "--size", "96x48"]
OSNET = (
    "osnet_x0_25_msmt17_combineall_256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_labelsmooth_flip_jitter.pth"
)


@cache
def views(people=4, each=4, seed=0):
    return [
        (person, view, image)
        for person, row in enumerate(draw_people(people, each, seed), 1)
        for view, image in enumerate(row)
    ]


def pictures(pattern, **drawing):
    """Makes a folder whose files are named by `pattern`, from each one's person and view."""

    def make(folder):
        for person, view, image in views(**drawing):
            path = folder / pattern.format(person=person, view=view, camera=view % 2 + 1, side="ab"[view % 2])
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)

    return make


def picture(path):
    views()[0][2].save(path)


def table(path):
    crops(path.with_suffix(""))
    rows = [f"{path.stem}/{person}_{view}.png,{person},{view}\n" for person, view, _ in views()]
    path.write_text("path,person,camera\n" + "".join(rows))


def msmt17(folder):
    name = "{person:04}/{person:04}_{view:03}_{camera:02}_0303noon_0001_0.jpg"
    for part in ("train", "test"):
        pictures(f"{part}/{name}")(folder)
    for listing, chosen in {"train": range(4), "query": [0], "gallery": range(1, 4)}.items():
        rows = [f"{name.format(person=p, view=v, camera=v % 2 + 1)} {p}\n" for p, v, _ in views() if v in chosen]
        (folder / f"list_{listing}.txt").write_text("".join(rows))


def cuhk03(folder):
    for part in ("train", "val"):
        pictures(part + "/{person:04}_{view:02}.jpg")(folder)


def boxes(path):
    path.write_text("1,1,5,5,30,80\n2,1,8,5,30,80\n")


def crowd(path):
    path.write_text("".join(f"1,-1,{20 * (box % 8) + 1},{60 * (box // 8) + 1},20,60\n" for box in range(16)))


def sequence(folder):
    pictures("img1/{view:06}.jpg", people=1)(folder)
    (folder / "gt").mkdir()
    boxes(folder / "gt/gt.txt")


def video(path):
    subprocess.run(
        ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "testsrc=duration=0.2:size=160x120", path], check=True
    )


def train(*arguments):
    assert cli.main([str(argument) for argument in arguments]) == 0


def model(path):
    train("export", "--random", *NARROW, "-o", path)


def policy(path):
    command = ["reid-engine", "forget", "add", path, "someone", ROOT / "examples/crops/person1_view1.png"]
    subprocess.run([*command, "--threshold", "0.9"], check=True)


def gallery(path):
    subprocess.run(["reid-engine", "embed", ROOT / "examples/crops", "-o", path], check=True)


def site_index(folder):
    folder.mkdir()
    site_crops(crops := folder.with_name("site-crops"))
    subprocess.run(["reid-engine", "embed", crops, "-o", folder / "day.safetensors"], check=True)


def onnx(path):
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    torch.onnx.export(network, (torch.zeros(1, 3, 64, 32),), path, dynamo=False)


def our_checkpoint(path):
    torch.save(CfdNetwork(Variant("cfd-r18", 8, domains=2)).state_dict(), path)


def their_checkpoint(path):
    torch.save(settled(lambda: fast_reid(ibn="a", bottleneck=False, depths=(2,) * 4), BICUBIC).state_dict(), path)


def vit_folder(folder):
    folder.mkdir(parents=True)
    save_file(hugging_face_names(timm_vit(patches=16).state_dict()), folder / "model.safetensors")
    config = {"model_type": "vit", "hidden_act": "gelu", "hidden_size": 128, "num_attention_heads": 2, "patch_size": 16}
    config |= {"intermediate_size": 96, "num_hidden_layers": 2, "layer_norm_eps": 1e-6, "image_size": 64}
    (folder / "config.json").write_text(json.dumps(config))


def lora(folder):
    folder.mkdir()
    pair = {"lora_A": torch.full((2, 128), 0.01), "lora_B": torch.full((96, 2), 0.01)}
    tensors = {f"base_model.model.vit.layers.0.mlp.fc1.{name}.weight": value for name, value in pair.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"lora_alpha": 8}')


def checkpoint_of(family: str, path: Path) -> None:
    torch.save(network_of(family).state_dict(), path)


def from_the_checkout(path: Path) -> None:
    (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, path)


def fuzz_seeds(path: Path) -> None:
    from_the_checkout(path)
    Path("python").symlink_to(ROOT / "python")  # it imports the tests' ONNX networks


def imported_vit(path):
    checkpoint_of("transreid", checkpoint := path.with_suffix(".pth"))
    train("import", checkpoint, "--size", "64x32", "-o", path)


crops = pictures("{person}_{view}.png")
site_crops = pictures("{person}.png", people=120, each=1, seed=1)
market = partial(draw_market_layout, people=4, images_each=4, seed=0)

# A name that an example uses, and what makes it.
STAND_INS = {
    name: make
    for names, make in {
        "examples/crops weights/starter.safetensors tools/draw_search.py": from_the_checkout,
        "fuzz/seeds.py": fuzz_seeds,
        "crops archive gate-crops yard-crops a b": crops,
        "pictures-of-them": pictures("{view}.png", people=1),
        "site-index": site_index,
        "site-crops": site_crops,
        "another.jpg query.jpg": picture,
        "camera.mp4 camera.mkv gate.mp4 yard.mp4": video,
        "det.txt gate.txt yard.txt": boxes,
        "busy-hour.mp4": video,
        "busy-hour.txt": crowd,
        "MOT17-02": sequence,
        "data/Market-1501-v15.09.15 data/cuhk03-np/detected data/a data/b data/c data/staff": market,
        "data/MSMT17_V1": msmt17,
        "data/cuhk03": cuhk03,
        "data/cuhk_sysu": pictures("cropped_images/p{person}_s{view}_1.jpg"),
        "data/VIPeR": pictures("cam_{side}/{person:03}_0.bmp"),
        "data/shop.csv my-people.csv": table,
        "to-forget data/leavers": pictures("leaver {person}/{view}.png", people=2, seed=2),
        "model.safetensors": model,
        "policy.safetensors": policy,
        "gallery.safetensors": gallery,
        "osnet.onnx baseline_R50.onnx": onnx,
        "weights.pth": our_checkpoint,
        "market_sbs_R50-ibn.pth": their_checkpoint,
        f"runs/{OSNET}": partial(checkpoint_of, "osnet"),
        "transreid_market.pth": partial(checkpoint_of, "transreid-jigsaw"),
        "vit-folder": vit_folder,
        "my-lora": lora,
        "transreid.safetensors": imported_vit,
    }.items()
    for name in names.split()
}
