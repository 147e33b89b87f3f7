"""ResNets and SENets as fast-reid, reid-strong-baseline, TransReID and Torchreid build them."""

from ..errors import InputError
from .settings import Settings
from .trace import BatchNorm, Map, Trace
from .weights import Weights

PREFIXES = {"fast-reid": "backbone.", "strong-baseline": "base.", "transreid-resnet": "base.", "torchreid-resnet": ""}
PREFIXES |= {"torchreid-senet": ""}


def _shape(trace: Trace, layer: str) -> tuple[int, ...]:
    return trace.weights.take(f"{layer}.weight", *[None] * 4).shape


def _block(trace: Trace, x: Map, block: str, stride: int, bottleneck: bool, groups: int) -> Map:
    has = trace.weights.has
    shortcut = x
    # SENet's SE-ResNets follow Caffe, which strides in a block's first convolution.
    strides = (stride, 1) if has(rf"{trace.prefix}layer0\.") and groups == 1 else (1, stride)
    *inner, (last_kernel, _) = [(1, strides[0]), (3, strides[1]), (1, 1)] if bottleneck else [(3, stride), (3, 1)]
    for number, (kernel, step) in enumerate(inner, start=1):
        conv, norm = f"{block}.conv{number}", f"{block}.bn{number}"
        if has(rf"{norm}\.(IN|BN)\."):  # IBN-a
            half = _shape(trace, conv)[0] // 2
            x = trace.instance_norm(trace.conv(x, conv, f"{norm}.BN", kernel, step, skipped=half), f"{norm}.IN", half)
        else:
            x = trace.conv(x, conv, norm, kernel, step, groups=groups if number == 2 else 1, relu=True)
    conv, norm = f"{block}.conv{len(inner) + 1}", f"{block}.bn{len(inner) + 1}"
    if has(rf"{block}\.downsample\.") or (block.endswith(".0") and (bottleneck or stride > 1)):
        projection = f"{block}.downsample"
        kernel = 3 if _shape(trace, f"{projection}.0")[2] == 3 else 1  # SENet-154's are 3x3
        shortcut = trace.conv(shortcut, f"{projection}.0", f"{projection}.1", kernel, stride)
    ibn_b = has(rf"{block}\.IN\.")
    if gate := next((name for name in (f"{block}.se", f"{block}.se_module") if has(rf"{name}\.")), None):
        x = trace.gate(trace.conv(x, conv, norm, last_kernel), gate, gate, shortcut, relu=not ibn_b)
    else:
        x = trace.conv(x, conv, norm, last_kernel, residual=shortcut, relu=not ibn_b)
    return trace.instance_norm(x, f"{block}.IN") if ibn_b else x


def _stem(trace: Trace, x: Map, relu: bool) -> Map:
    has, stem = trace.weights.has, trace.prefix
    if has(rf"{stem}layer\d\.\d+\.IN\."):  # IBN-b
        return trace.instance_norm(trace.conv(x, f"{stem}conv1", None, 7, 2), f"{stem}bn1", relu=relu)
    if has(rf"{stem}layer0\."):
        stem += "layer0."
    if not has(rf"{trace.prefix}layer0\.conv3\."):
        return trace.conv(x, f"{stem}conv1", f"{stem}bn1", 7, 2, relu=relu)
    for number, stride in ((1, 2), (2, 1), (3, 1)):  # SENet-154
        x = trace.conv(x, f"{stem}conv{number}", f"{stem}bn{number}", 3, stride, relu=relu)
    return x


def _body(trace: Trace, x: Map, settings: Settings) -> tuple[Map, str]:
    """The last feature map, and the network's usual name."""
    weights, prefix = trace.weights, trace.prefix
    x = trace.max_pool(_stem(trace, x, settings["stem"] == "relu"), settings["max_pool"])
    bottleneck = weights.has(rf"{prefix}layer\d\.\d+\.conv3\.")
    first = f"{prefix}layer1.0"
    groups = max(_shape(trace, f"{first}.conv1")[0] // _shape(trace, f"{first}.conv2")[1], 1) if bottleneck else 1
    layers = 2
    for stage, stride in enumerate((1, 2, 2, settings["last_stride"]), start=1):
        depth = max(weights.count(f"{prefix}layer{stage}"), 1)
        # Non-local blocks follow a stage's last residual blocks.
        plain = max(depth - weights.count(f"{prefix}NL_{stage}"), 0)
        for index in range(depth):
            x = _block(trace, x, f"{prefix}layer{stage}.{index}", 1 if index else stride, bottleneck, groups)
            if index >= plain:
                x = trace.non_local(x, f"{prefix}NL_{stage}.{index - plain}")
        layers += depth * (3 if bottleneck else 2)
    extras = {"-ibn": r".*\.IN\.", "-nl": f"{prefix}NL_"}
    name = "se-" * weights.has(r".*\.se(_module)?\.") + ("resnet" if groups == 1 else "resnext")
    return x, f"{name}{layers}" + "".join(label for label, pattern in extras.items() if weights.has(pattern))


def _pool(trace: Trace, x: Map, settings: Settings) -> Map:
    if settings["pooling"] == "average":
        return trace.average(x)
    if trace.weights.has(name := "heads.pool_layer.p"):
        settings.found["gem_p"] = p = float(trace.weights.take(name, 1))
        if p <= 0:
            raise InputError(f"{trace.weights.path}: tensor {name} is {p}, but GeM's exponent must be positive")
    return trace.gem(x, settings["gem_p"])


def torchreid_fc(trace: Trace, pooled: Map) -> Map:
    return trace.conv(pooled, "fc.0", "fc.1", bias=True, linear=True, relu=True)


def fast_reid_neck(weights: Weights) -> tuple[str | None, str]:
    """The convolution that EMBEDDING_DIM adds, if there is one, and the batch norm."""
    if weights.has(r"heads\.bottleneck\.1\."):
        return "heads.bottleneck.0", "heads.bottleneck.1"
    return None, "heads.bnneck" if weights.has(r"heads\.bnneck\.") else "heads.bottleneck.0"


def _neck_head(trace: Trace, pooled: Map, settings: Settings) -> None:
    weights, neck = trace.weights, "bottleneck"
    if trace.prefix == PREFIXES["fast-reid"]:
        reduction, neck = fast_reid_neck(weights)
        if reduction:
            pooled = trace.conv(pooled, reduction, None)
    elif weights.has(r"classifier\.bias") and not weights.has(neck):  # trained with no neck
        settings.found["feature"] = "before-neck"
    after = settings["feature"] == "after-neck"
    norm = BatchNorm.taken(weights, neck, pooled.channels, pooled.node) if after or weights.has(neck) else None
    trace.embedding(pooled, norm if after else None)


def trace_resnet(trace: Trace, images: Map, settings: Settings) -> str:
    """Returns the network's name."""
    x, name = _body(trace, images, settings)
    pooled = _pool(trace, x, settings)
    if trace.prefix:
        _neck_head(trace, pooled, settings)
    else:
        trace.embedding(torchreid_fc(trace, pooled) if settings.preset.endswith("fc512") else pooled)
    return name
