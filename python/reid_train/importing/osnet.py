"""Torchreid's OSNet, with its IBN and AIN forms."""

from .resnet import torchreid_fc
from .trace import Map, Trace

STREAMS = "abcd"


def _unit(trace: Trace, x: Map, layer: str) -> Map:
    return trace.conv(x, f"{layer}.conv", f"{layer}.bn", relu=True)


def _light_convs(block: str, stream: int, ain: bool) -> list[str]:
    if ain:
        return [f"{block}.conv2.{stream}.layers.{index}" for index in range(stream + 1)]
    layer = f"{block}.conv2{STREAMS[stream]}"
    return [f"{layer}.{index}" for index in range(stream + 1)] if stream else [layer]


def _block(trace: Trace, x: Map, block: str, ain: bool) -> Map:
    narrow, total = _unit(trace, x, f"{block}.conv1"), None
    for stream, letter in enumerate(STREAMS):
        y = narrow
        for layer in _light_convs(block, stream, ain):
            y = trace.conv(y, f"{layer}.conv1", None)
            y = trace.conv(y, f"{layer}.conv2", f"{layer}.bn", 3, depthwise=True, relu=True)
        total = trace.gate(y, f"{block}.gate", f"{block}.gate.{letter}", total)
    assert total is not None
    if x.channels != len(STREAMS) * narrow.channels:
        x = trace.conv(x, f"{block}.downsample.conv", f"{block}.downsample.bn")
    last, normed = f"{block}.conv3", trace.weights.has(rf"{block}\.IN\.")
    if ain and normed:  # the instance norm comes before the shortcut joins; in the IBN form, after
        return trace.instance_norm(trace.conv(total, f"{last}.conv", None), f"{block}.IN", residual=x)
    y = trace.conv(total, f"{last}.conv", f"{last}.bn", residual=x, relu=not normed)
    return trace.instance_norm(y, f"{block}.IN") if normed else y


def trace_osnet(trace: Trace, images: Map) -> str:
    """Returns the network's name."""
    ain, normed = trace.weights.has(r"pool\d\."), trace.weights.has(r"conv\d\.\d\.IN\.")
    x = trace.conv(images, "conv1.conv", None if normed else "conv1.bn", 7, 2, relu=not normed)
    x = trace.max_pool(trace.instance_norm(x, "conv1.bn") if normed else x)
    for stage in (2, 3, 4):
        for index in (0, 1):
            x = _block(trace, x, f"conv{stage}.{index}", ain)
        if stage < 4:
            transition = f"pool{stage}" if ain else f"conv{stage}.2"
            x = trace.halve(_unit(trace, x, f"{transition}.0"), f"{transition}.1")
    trace.embedding(torchreid_fc(trace, trace.average(_unit(trace, x, "conv5"))))
    return "osnet-ain" if ain else "osnet-ibn" if normed else "osnet"
