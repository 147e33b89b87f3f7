"""Narrow networks with other projects' tensor names and forward passes, written apart from the importer."""

import json
from collections import OrderedDict
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from reid_train.figures import draw_people
from reid_train.images import normalise, read_pixels, resized_pixels, unit_range
from reid_train.variant import InputFormat
from reid_train.vit import VIT_INPUT

BILINEAR = InputFormat(64, 32)
BICUBIC = replace(BILINEAR, resize="pillow-bicubic")
HALF = replace(VIT_INPUT, height=64, width=32)
HALF_BICUBIC = replace(HALF, resize="pillow-bicubic")
PADDED_POOL, CEIL_POOL, SMALL_POOL = nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True), nn.MaxPool2d(2)


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def conv(inputs, outputs, kernel=1, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def instance_norm(channels):
    return nn.InstanceNorm2d(channels, affine=True)


class Wired(nn.Module):
    """Named parts, and a function of this module and its input."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def pooled():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def classifier(width, bias=False):
    """Holds tensors, and does nothing at inference."""
    layer = nn.Linear(width, 5, bias)
    return Wired(lambda _, x: x, weight=layer.weight, bias=layer.bias)


def excitation(channels, linear):
    if linear:
        fc = nn.Sequential(nn.Linear(channels, 3, False), nn.ReLU(), nn.Linear(3, channels, False), nn.Sigmoid())
        return Wired(lambda m, x: x * m.fc(x.mean((2, 3)))[..., None, None], fc=fc)

    def wiring(m, x):
        return x * m.fc2(m.fc1(x.mean((2, 3), keepdim=True)).relu()).sigmoid()

    return Wired(wiring, fc1=nn.Conv2d(channels, 3, 1), fc2=nn.Conv2d(3, channels, 1))


def residual_block(inputs, inner, stride, bottleneck, ibn, se="", groups=1, wide_shortcut=False):
    """`se` is "linear" as in fast-reid, "conv" as in timm, or "senet"."""

    def wiring(m, x):
        y = m.bn2(m.conv2(m.bn1(m.conv1(x)).relu()))
        return m.IN(gate(m.bn3(m.conv3(y.relu())) if bottleneck else y) + m.downsample(x)).relu()

    def halves(m, x):
        return torch.cat([m.IN(x[:, : inner // 2]), m.BN(x[:, inner // 2 :])], 1)

    outputs = 4 * inner if bottleneck else inner
    parts = {"bn1": nn.BatchNorm2d(inner), "bn2": nn.BatchNorm2d(inner), "downsample": nn.Identity()}
    if bottleneck:
        first, second = (stride, 1) if (se, groups) == ("senet", 1) else (1, stride)
        parts |= {"conv1": conv(inputs, inner, 1, first), "conv2": conv(inner, inner, 3, second, groups)}
        parts |= {"conv3": conv(inner, outputs), "bn3": nn.BatchNorm2d(outputs)}
    else:
        parts |= {"conv1": conv(inputs, inner, 3, stride), "conv2": conv(inner, inner, 3)}
    nn.init.constant_(parts["bn3" if bottleneck else "bn2"].weight, 0.3)
    if ibn == "a":
        parts["bn1"] = Wired(halves, IN=instance_norm(inner // 2), BN=nn.BatchNorm2d(inner // 2))
    if stride > 1 or inputs != outputs:
        parts["downsample"] = nn.Sequential(
            conv(inputs, outputs, 3 if wide_shortcut else 1, stride), nn.BatchNorm2d(outputs)
        )
    gate = parts["se_module" if se == "senet" else "se"] = excitation(outputs, se == "linear") if se else nn.Identity()
    return Wired(wiring, IN=instance_norm(outputs) if ibn == "b" else nn.Identity(), **parts)


def non_local(channels, inner):
    def wiring(m, x):
        theta, phi, g = (layer(x).flatten(2) for layer in (m.theta, m.phi, m.g))
        y = torch.einsum("nci,ncj,ndj->ndi", theta, phi, g) / theta.shape[2]
        return x + m.W(y.unflatten(2, x.shape[2:]))

    out = nn.Sequential(nn.Conv2d(inner, channels, 1), nn.BatchNorm2d(channels))
    nn.init.constant_(out[1].weight, 0.2)
    return Wired(wiring, W=out, **{name: nn.Conv2d(channels, inner, 1) for name in ("theta", "phi", "g")})


def resnet(last_stride=1, relu=True, pool=PADDED_POOL, ibn="", inner=0, bottleneck=True, depths=(1, 2, 2, 1), **block):
    """With `inner`, a non-local block of that width follows the last block of stages 2 and 3."""

    def wiring(m, x):
        x = m.bn1(m.conv1(x))
        x = pool(x.relu() if relu else x)
        for stage in (1, 2, 3, 4):
            x = getattr(m, f"layer{stage}")(x)
            x = getattr(m, f"NL_{stage}", nn.Identity())(x)
        return x

    parts, channels = {"conv1": conv(3, 8, 7, 2), "bn1": instance_norm(8) if ibn == "b" else nn.BatchNorm2d(8)}, 8
    for stage, (depth, stride) in enumerate(zip(depths, (1, 2, 2, last_stride), strict=True), start=1):
        parts[f"layer{stage}"] = blocks = nn.Sequential()
        for index in range(depth):
            kind = ibn if stage < (4 if ibn == "a" else 3) else ""
            blocks.append(residual_block(channels, 4 << stage, 1 if index else stride, bottleneck, kind, **block))
            channels = (16 if bottleneck else 4) << stage
        if inner and stage in (2, 3):
            parts[f"NL_{stage}"] = nn.Sequential(non_local(channels, inner))
    return Wired(wiring, **parts)


def fast_reid(pooling="average", reduced=0, **body):
    def gem(m, x):
        return x.clamp(min=1e-6).pow(m.p).mean((2, 3), keepdim=True).pow(1 / m.p)

    pools = {"average": nn.AdaptiveAvgPool2d(1), "fixed": Wired(gem, p=3.0)}
    pool = pools.get(pooling) or Wired(gem, p=nn.Parameter(torch.tensor([2.2])))
    width = 256 if body.get("bottleneck", True) else 64
    neck = [conv(width, reduced), nn.BatchNorm2d(reduced)] if reduced else [nn.BatchNorm2d(width)]
    heads = chain(pool_layer=pool, bottleneck=nn.Sequential(*neck), classifier=classifier(width))
    return chain(backbone=resnet(pool=CEIL_POOL, **body), heads=heads)


def strong_baseline(**body):
    return chain(base=resnet(**body), gap=pooled(), bottleneck=nn.BatchNorm1d(256), classifier=classifier(256))


def senet(deep=False, **body):
    stem = {"conv1": conv(3, 8, 3 if deep else 7, 2), "bn1": nn.BatchNorm2d(8), "relu1": nn.ReLU()}
    for n in (2, 3) if deep else ():
        stem |= {f"conv{n}": conv(8, 8, 3), f"bn{n}": nn.BatchNorm2d(8), f"relu{n}": nn.ReLU()}
    trunk = resnet(se="senet", wide_shortcut=deep, **body)
    stages = {name: stage for name, stage in trunk.named_children() if name.startswith("layer")}
    return {"layer0": chain(**stem, pool=CEIL_POOL), **stages}


def torchreid_head(width):
    return nn.Sequential(nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU())


def torchreid(fc=False, **body):
    trunk = resnet(last_stride=1 if fc else 2, **body)
    parts = dict(trunk.named_children()) | {"fc": torchreid_head(256) if fc else nn.Identity()}
    return Wired(lambda m, x: m.fc(trunk(x).mean((2, 3))), classifier=classifier(32, bias=True), **parts)


def unit(inputs, outputs, kernel=1, stride=1, norm=nn.BatchNorm2d, last=nn.ReLU):
    return chain(conv=conv(inputs, outputs, kernel, stride), bn=norm(outputs), last=last())


def os_block(inputs, outputs, ain, normed):
    def wiring(m, x):
        narrow = m.conv1(x)
        y = m.conv3(sum(m.gate(stream(narrow)) for stream in streams))
        return (m.IN(y) + m.downsample(x) if ain else m.IN(y + m.downsample(x))).relu()

    def light():
        return chain(conv1=conv(mid, mid), conv2=conv(mid, mid, 3, groups=mid), bn=nn.BatchNorm2d(mid), relu=nn.ReLU())

    mid = outputs // 4
    streams = [nn.Sequential(*(light() for _ in range(length))) for length in (1, 2, 3, 4)]
    if ain:
        parts = {"conv2": nn.ModuleList(chain(layers=stream) for stream in streams)}
    else:
        parts = dict(zip(("conv2a", "conv2b", "conv2c", "conv2d"), [streams[0][0], *streams[1:]], strict=True))
    block = Wired(
        wiring,
        conv1=unit(inputs, mid),
        gate=excitation(mid, linear=False),
        conv3=unit(mid, outputs, norm=nn.Identity if ain and normed else nn.BatchNorm2d, last=nn.Identity),
        downsample=nn.Identity() if inputs == outputs else unit(inputs, outputs, last=nn.Identity),
        IN=instance_norm(outputs) if normed else nn.Identity(),
        **parts,
    )
    # A weak branch, whose ReLUs are mostly open, keeps a random network from chaos.
    nn.init.constant_((block.IN if ain and normed else block.conv3.bn).weight, 0.3)
    for layer in (layer for stream in streams for layer in stream):
        nn.init.constant_(layer.bn.bias, 1.0)
    return block


def osnet(form=""):
    normed = {"": (), "ibn": ((2, 0), (2, 1)), "ain": ((2, 0), (2, 1), (3, 1), (4, 0))}[form]
    layers = {"conv1": unit(3, 8, 7, 2, instance_norm if form else nn.BatchNorm2d), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for stage, widths in ((2, (8, 32, 32)), (3, (32, 64, 64)), (4, (64, 64, 64))):
        blocks = (os_block(*widths[index : index + 2], form == "ain", (stage, index) in normed) for index in (0, 1))
        layers[f"conv{stage}"] = nn.Sequential(*blocks)
        transition = nn.Sequential(unit(widths[2], widths[2]), nn.AvgPool2d(2))
        if stage < 4 and form == "ain":
            layers[f"pool{stage}"] = transition
        elif stage < 4:
            layers[f"conv{stage}"].append(transition)
    return chain(**layers, conv5=unit(64, 64), pool=pooled(), fc=torchreid_head(64), classifier=classifier(32, True))


def row_of(table, camera):
    return table.mean(0) if camera is None else table[camera]


def timm_tokens(m, x):
    x = torch.cat([m.cls_token.expand(len(x), 1, -1), m.patch_embed(x).flatten(2).mT], 1) + m.pos_embed
    return x if m.sie_embed is None else x + 3 * row_of(m.sie_embed, m.camera)


def timm_vit(stride=16, patches=8, epsilon=1e-6, scaled=False, heads=2, small=False, cameras=0):
    """Two blocks. With `cameras`, it uses the one that `camera` names, or their mean."""

    def attention(m, x):
        queries, keys, values = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in m.qkv(x).chunk(3, 2))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, scale=128**-0.5 if small else None)
        return m.proj(mixed.transpose(1, 2).flatten(2))

    def block_wiring(m, x):
        x = x + m.ls1(m.attn(m.norm1(x)))
        return x + m.ls2(m.mlp(m.norm2(x)))

    def scale():
        return Wired(lambda m, x: m.gamma * x, gamma=nn.Parameter(torch.rand(128))) if scaled else nn.Identity()

    def block():
        norms = {name: nn.LayerNorm(128, epsilon) for name in ("norm1", "norm2")}
        attn = Wired(attention, qkv=nn.Linear(128, 384, not small), proj=nn.Linear(128, 128))
        mlp = chain(fc1=nn.Linear(128, 96), act=nn.GELU(), fc2=nn.Linear(96, 128))
        return Wired(block_wiring, attn=attn, mlp=mlp, ls1=scale(), ls2=scale(), **norms)

    return Wired(
        lambda m, x: m.norm(m.blocks(timm_tokens(m, x)))[:, 0],
        patch_embed=chain(proj=nn.Conv2d(3, 128, 16, stride)),
        cls_token=nn.Parameter(0.1 * torch.randn(1, 1, 128)),
        pos_embed=nn.Parameter(0.1 * torch.randn(1, 1 + patches, 128)),
        blocks=nn.Sequential(block(), block()),
        norm=nn.LayerNorm(128, epsilon),
        sie_embed=nn.Parameter(0.1 * torch.randn(cameras, 1, 128)) if cameras else None,
        camera=None,
    )


def transreid(after=False, **body):
    def wiring(m, x):
        necked = m.bottleneck(feature := m.base(x))
        return necked if after else feature

    return Wired(wiring, base=timm_vit(**body), bottleneck=nn.BatchNorm1d(128), classifier=classifier(128))


def transreid_jigsaw(parts, after=False, **body):
    """`parts` are the patches of each local feature, counted from 0."""

    def wiring(m, x):
        x = m.base.blocks[0](timm_tokens(m.base, x))
        features = [m.b1(x)[:, 0], *(m.b2(torch.cat([x[:, :1], x[:, 1:][:, part]], 1))[:, 0] for part in parts)]
        necked = [neck(feature) for neck, feature in zip(necks.values(), features, strict=True)]
        first, *others = necked if after else features
        return torch.cat([first, *(feature / 4 for feature in others)], 1)

    necks = {f"bottleneck{suffix}": nn.BatchNorm1d(128) for suffix in ("", "_1", "_2", "_3", "_4")}
    b1, b2 = (nn.Sequential(timm_vit().blocks[0], nn.LayerNorm(128, 1e-6)) for _ in range(2))
    return Wired(wiring, base=timm_vit(**body), b1=b1, b2=b2, classifier_4=classifier(128), **necks)


def fast_reid_vit(reduced=0, **body):
    neck = [conv(128, reduced), nn.BatchNorm2d(reduced)] if reduced else [nn.BatchNorm2d(128)]
    return chain(
        backbone=timm_vit(**body), grid=nn.Unflatten(1, (-1, 1, 1)), heads=chain(bottleneck=nn.Sequential(*neck))
    )


def clip_reid(after=False, cameras=0):
    def block_wiring(m, x):
        x = x + m.attn(*[m.ln_1(x)] * 3)[0]
        return x + m.mlp(m.ln_2(x))

    def block():
        quick = Wired(lambda _, x: x / (1 + (-1.702 * x).exp()))
        mlp = chain(c_fc=nn.Linear(128, 96), gelu=quick, c_proj=nn.Linear(96, 128))
        attn = nn.MultiheadAttention(128, 2, batch_first=True)
        nn.init.normal_(attn.in_proj_bias, std=0.1)
        return Wired(block_wiring, attn=attn, mlp=mlp, ln_1=nn.LayerNorm(128), ln_2=nn.LayerNorm(128))

    def wiring(m, x):
        vit = m.image_encoder
        first = vit.class_embedding + (row_of(m.cv_embed, m.camera) if cameras else 0)
        x = torch.cat([first.expand(len(x), 1, -1), vit.conv1(x).flatten(2).mT], 1) + vit.positional_embedding
        feature = vit.ln_post(vit.transformer(vit.ln_pre(x)))[:, 0]
        necked = [m.bottleneck(feature), m.bottleneck_proj(feature @ vit.proj)]
        return torch.cat(necked if after else [feature, feature @ vit.proj], 1)

    shapes = {"class_embedding": (128,), "positional_embedding": (9, 128), "proj": (128, 40)}
    encoder = Wired(
        None,
        conv1=nn.Conv2d(3, 128, 16, 16, bias=False),
        ln_pre=nn.LayerNorm(128),
        transformer=chain(resblocks=nn.Sequential(block(), block())),
        ln_post=nn.LayerNorm(128),
        **{name: nn.Parameter(0.1 * torch.randn(shape)) for name, shape in shapes.items()},
    )
    return Wired(
        wiring,
        image_encoder=encoder,
        cv_embed=nn.Parameter(0.1 * torch.randn(cameras, 128)) if cameras else None,
        camera=None,
        bottleneck=nn.BatchNorm1d(128),
        bottleneck_proj=nn.BatchNorm1d(40),
        **{name: classifier(8) for name in ("classifier_proj", "text_encoder", "prompt_learner")},
    )


def hugging_face_names(state, in_memory=False):
    """A timm ViT's tensors, as a `ViTForImageClassification` files them, or as transformers 5 holds them."""
    renames = {
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "blocks": "layers" if in_memory else "encoder.layer",
        "norm.": "layernorm.",
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.proj": "attention.o_proj" if in_memory else "attention.output.dense",
    } | ({} if in_memory else {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"})
    renamed = {"classifier.weight": torch.zeros(5, 128), "vit.pooler.dense.bias": torch.zeros(128)}
    for name, value in state.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        for part, third in zip(
            ("query", "key", "value"), value.chunk(3) if "qkv" in name else [value] * 3, strict=True
        ):
            layer = f"attention.{part[0]}_proj" if in_memory else f"attention.attention.{part}"
            renamed[f"vit.{name.replace('attn.qkv', layer)}"] = third.clone()
    return renamed


def write_vit_folder(folder, kind="vit"):
    """A random Hugging Face model with a grid of 4x4 patches. Returns the timm network that it is."""
    network = timm_vit(patches=16, scaled=kind == "dinov2")
    folder.mkdir()
    save_file(
        (dinov2_names if kind == "dinov2" else hugging_face_names)(network.state_dict()), folder / "model.safetensors"
    )
    config = {"model_type": kind, "hidden_act": "gelu", "hidden_size": 128, "num_attention_heads": 2, "patch_size": 16}
    config |= {"intermediate_size": 96, "num_hidden_layers": 2, "layer_norm_eps": 1e-6, "image_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    return network


def dinov2_names(state):
    """A timm ViT's tensors, with layer scales, as a `Dinov2Model` files them."""
    renames = {"vit.": "", "layernorm_before": "norm1", "layernorm_after": "norm2", "intermediate.dense": "mlp.fc1"}
    renames |= {f"{block}.output.dense": f"{block}.mlp.fc2" for block in (0, 1)}
    renames |= {f"ls{number}.gamma": f"layer_scale{number}.lambda1" for number in (1, 2)}
    renamed = {}
    for name, value in hugging_face_names(state).items():
        for old, new in renames.items():
            name = name.replace(old, new)
        renamed[name] = value
    return renamed


class Family(NamedTuple):
    build: object
    form: InputFormat
    preset: str
    flags: tuple = ()


FAMILIES = {
    "bot": Family(fast_reid, BICUBIC, "fast-reid-bot"),
    "bot-reduced": Family(lambda: fast_reid(reduced=24), BICUBIC, "fast-reid-bot"),
    "bot-r18-ibn": Family(lambda: fast_reid(ibn="a", bottleneck=False, depths=(2,) * 4), BICUBIC, "fast-reid-bot"),
    "agw": Family(lambda: fast_reid("fixed", inner=1), BICUBIC, "fast-reid-agw"),
    "sbs-ibn": Family(lambda: fast_reid("learnt", ibn="a", inner=12), BICUBIC, "fast-reid-sbs"),
    "strong": Family(lambda: strong_baseline(relu=False), BILINEAR, "strong-baseline"),
    "strong-ibn": Family(lambda: strong_baseline(ibn="a"), BILINEAR, "strong-baseline-ibn"),
    "torchreid": Family(torchreid, BILINEAR, "torchreid-resnet"),
    "torchreid-ibn-b": Family(lambda: torchreid(ibn="b"), BILINEAR, "torchreid-resnet"),
    "torchreid-fc": Family(lambda: torchreid(fc=True), BILINEAR, "torchreid-resnet-fc512"),
    "osnet": Family(osnet, BILINEAR, "torchreid-osnet"),
    "osnet-ibn": Family(lambda: osnet("ibn"), BILINEAR, "torchreid-osnet"),
    "osnet-ain": Family(lambda: osnet("ain"), BILINEAR, "torchreid-osnet"),
    "transreid-resnet": Family(
        lambda: strong_baseline(relu=False, pool=SMALL_POOL),
        BILINEAR,
        "transreid-resnet",
        ("--preset", "transreid-resnet"),
    ),
    "transreid": Family(transreid, HALF, "transreid"),
    "transreid-after": Family(
        lambda: transreid(after=True, stride=12, patches=10), HALF, "transreid", ("--feature", "after-neck")
    ),
    "timm-scaled": Family(lambda: timm_vit(scaled=True), HALF_BICUBIC, "timm-vit"),
    "timm-heads-of-32": Family(lambda: timm_vit(heads=4), HALF_BICUBIC, "timm-vit", ("--heads", "4")),
    "transreid-small": Family(lambda: transreid(heads=8, small=True), HALF, "transreid"),
    # Eight patches, rotated by four, then the two halves dealt in turn.
    "transreid-jigsaw": Family(
        lambda: transreid_jigsaw([[4, 0], [5, 1], [6, 2], [7, 3]], cameras=3), HALF, "transreid"
    ),
    # Eight patches do not make three groups, so the last but one comes twice.
    "transreid-jigsaw-uneven": Family(
        lambda: transreid_jigsaw([[1, 4], [7, 2], [5, 0], [3, 6]], after=True),
        HALF,
        "transreid",
        ("--feature", "after-neck", "--jigsaw-shift", "2", "--jigsaw-groups", "3"),
    ),
    "fast-reid-vit": Family(fast_reid_vit, HALF_BICUBIC, "fast-reid-vit"),
    "fast-reid-vit-reduced": Family(lambda: fast_reid_vit(reduced=24), HALF_BICUBIC, "fast-reid-vit"),
    "clip": Family(lambda: clip_reid(cameras=3), HALF, "clip-reid"),
    "clip-after": Family(lambda: clip_reid(after=True), HALF, "clip-reid", ("--feature", "after-neck")),
    "bot-se-ibn": Family(lambda: fast_reid(ibn="a", se="linear"), BICUBIC, "fast-reid-bot"),
    "timm-se-resnext": Family(lambda: torchreid(se="conv", groups=4), BILINEAR, "torchreid-resnet"),
    "senet": Family(lambda: chain(**senet(last_stride=2), gap=pooled()), BILINEAR, "torchreid-senet"),
    "senet-fc": Family(
        lambda: chain(**senet(), gap=pooled(), fc=torchreid_head(256)), BILINEAR, "torchreid-senet-fc512"
    ),
    "strong-senet-deep": Family(
        lambda: chain(base=chain(**senet(deep=True, groups=2)), gap=pooled(), bottleneck=nn.BatchNorm1d(256)),
        BILINEAR,
        "strong-baseline-senet",
    ),
}


@torch.no_grad()
def settled(build, form):
    """Seeded weights, with every norm moved off its starting values and each batch norm fitted to drawn people."""

    def fit(norm, inputs):
        values = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(values.mean(1))
        norm.running_var.copy_(values.var(1) + values.var(1).mean())

    torch.manual_seed(0)
    network, hooks = build().eval(), []
    for layer in network.modules():
        if "Norm" in type(layer).__name__:
            layer.weight *= (0.1 * torch.randn_like(layer.weight)).exp()
            layer.bias += 0.1 * torch.randn_like(layer.bias)
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            hooks.append(layer.register_forward_pre_hook(fit))
    network(normalise(unit_range(torch.stack([resized_pixels(view, form) for view in people()])), form))
    for hook in hooks:
        hook.remove()
    return network


@cache
def people():
    return [view for [view] in draw_people(6, 1, seed=1)]


@cache
def network_of(family):
    return settled(*FAMILIES[family][:2])


@torch.no_grad()
def embeddings(network, form, paths):
    pixels = torch.stack([read_pixels(path, form) for path in paths])
    return functional.normalize(network(normalise(unit_range(pixels), form)).flatten(1)).numpy()


def embeddings_at_camera(family, camera, paths):
    network = network_of(family)
    with patch.object(getattr(network, "base", network), "camera", camera):
        return embeddings(network, FAMILIES[family].form, paths)


def worst(ours, theirs):
    return float(torch.from_numpy(ours - theirs).norm(dim=1).max())


def closest(rows):
    return float(torch.pdist(torch.from_numpy(rows)).min())
