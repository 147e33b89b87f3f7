"""The peers' 8-bit forms of a network, each made by the tool that its makers recommend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .work import INPUT, Work

PRODUCTS = ("Conv", "Gemm", "MatMul")


class _Batches:
    """What ONNX Runtime calls a data reader."""

    def __init__(self, batches: Iterator[NDArray[Any]]) -> None:
        self.batches = batches

    def get_next(self) -> dict[str, NDArray[Any]] | None:
        return next(({INPUT: batch} for batch in self.batches), None)


def _nodes_to_round(path: Path) -> list[str]:
    """Products with stored weights, and the sums, ReLUs and pools that follow convolutions directly.

    Rounding a CFD module's or a norm's small steps too would only slow a runtime down.
    """
    import onnx

    graph = onnx.load(path).graph
    stored, rounded, names = {tensor.name for tensor in graph.initializer}, set[str](), []
    for node in graph.node:
        follows = node.op_type in ("Add", "Relu", "MaxPool") and not rounded.isdisjoint(node.input)
        if follows or (node.op_type in PRODUCTS and node.input[1] in stored):
            names.append(node.name)
            rounded.update(node.output if follows or node.op_type == "Conv" else ())
    return names


def with_rounding_nodes(work: Work, *, for_tensor_rt: bool) -> Path:
    """The export, with QuantizeLinear and DequantizeLinear nodes at measured ranges."""
    from onnxruntime import quantization

    folded, path = work.scratch / "folded.onnx", work.scratch / "int8.onnx"
    # Its optimiser would put casts into an fp16 network.
    quantization.quant_pre_process(work.onnx, folded, skip_optimization=for_tensor_rt, skip_symbolic_shape=True)
    quantization.quantize_static(
        folded,
        path,
        _Batches(work.calibration_batches()),
        per_channel=True,
        activation_type=quantization.QuantType.QInt8 if for_tensor_rt else quantization.QuantType.QUInt8,
        nodes_to_quantize=_nodes_to_round(folded),
        extra_options={"ActivationSymmetric": True, "QuantizeBias": False} if for_tensor_rt else None,
    )
    return path


def for_onnx_runtime(work: Work) -> Path:
    """A transformer's ranges are measured as it runs, and a convolutional network's beforehand."""
    from onnxruntime import quantization

    if not work.is_transformer:
        return with_rounding_nodes(work, for_tensor_rt=False)
    path = work.scratch / "dynamic.onnx"
    quantization.quantize_dynamic(work.onnx, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return path


def _small_steps(model: Any) -> list[str]:
    """What `_nodes_to_round` leaves out, in OpenVINO's graph. Rounding CFD's statistics ruins the embedding."""
    rounded, names = set[str](), []
    for node in model.get_ordered_ops():
        kind, sources = node.get_type_name(), {value.get_node().get_name() for value in node.input_values()}
        if kind.endswith("Convolution") or (kind in ("Add", "Relu", "MaxPool") and not rounded.isdisjoint(sources)):
            rounded.add(node.get_name())
        elif kind not in ("Parameter", "Constant", "Result"):
            names.append(node.get_friendly_name())
    return names


def for_open_vino(work: Work, model: Any) -> Any:
    import nncf

    batches = list(work.calibration_batches())
    if work.is_transformer:
        settings = {"model_type": nncf.ModelType.TRANSFORMER}
    else:
        settings = {"ignored_scope": nncf.IgnoredScope(names=_small_steps(model), validate=False)}
    return nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches), **settings)
