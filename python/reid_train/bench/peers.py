"""The engine's peers, each set up at its best for one batch size: in fp32 on the CPU, fp16 on a GPU, or 8 bits."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import int8
from .replay import Replay
from .work import INPUT, OUTPUT, Call, Work


def eager(work: Work) -> Call:
    torch.backends.cudnn.benchmark = True
    return lambda: work.awaited(work.network(work.images))


def compiled(work: Work, mode: str = "default") -> Call:
    """Channels last, and frozen weights, which lets it pack them and fold constants."""
    from torch._inductor import config  # slow to import

    torch.backends.cudnn.benchmark = True
    work = work.channels_last()
    call = partial(torch.compile(work.network, fullgraph=True, dynamic=False, mode=mode), work.images)
    # Dynamo reads only the global setting, and only while it traces, which is in the first call.
    with config.patch(freezing=True):
        call()
    # Inductor's own CUDA graphs would check guards and copy the input in every call.
    return Replay(call) if work.device == "cuda" else call


def onnx_runtime(work: Work) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = work.threads
    provider, settings = f"{work.device.upper()}ExecutionProvider", {}
    if provider not in onnxruntime.get_available_providers():
        raise ModuleNotFoundError(provider)
    if work.device == "cuda":
        work, settings = work.nhwc_input(), {"enable_cuda_graph": "1", "prefer_nhwc": "1"}
    path = work.onnx if work.calibration is None else int8.for_onnx_runtime(work)
    session = onnxruntime.InferenceSession(path, options, providers=[(provider, settings)], enable_fallback=False)
    # With a library missing, it only warns, and runs on the CPU.
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")

    # Bound once, because its graph replays the addresses of the first run.
    binding, buffers = session.io_binding(), {INPUT: work.images, OUTPUT: work.blank_embeddings()}
    for bind, (name, buffer) in zip((binding.bind_input, binding.bind_output), buffers.items(), strict=True):
        element = torch.empty(0, dtype=buffer.dtype).numpy().dtype
        bind(name, work.device, buffer.device.index or 0, element, tuple(buffer.shape), buffer.data_ptr())

    def call() -> Tensor:
        # It waits for its own stream.
        session.run_with_iobinding(binding)
        return buffers[OUTPUT]

    return call


def read_for_open_vino(file: Path) -> Any:
    # It would report usage on import. Without that module it keeps quiet.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino.Core().read_model(file)


def open_vino_request(model: Any, threads: int, *, in_fp32: bool = True) -> Any:
    """Left to itself, it takes bf16 or fp16 wherever the processor has them."""
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if in_fp32 else {}
    return openvino.Core().compile_model(model, "CPU", settings).create_infer_request()


def open_vino(work: Work, *, in_fp32: bool = True) -> Call:
    model = read_for_open_vino(work.onnx)
    if work.calibration is not None:
        # Its progress bars would land among the results.
        with redirect_stdout(sys.stderr):
            model = int8.for_open_vino(work, model)
    request, images = open_vino_request(model, work.threads, in_fp32=in_fp32), work.images.numpy()
    return lambda: torch.from_numpy(request.infer([images], share_inputs=True)[0])


def _tensor_rt_engine(work: Work) -> Any:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    graph = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(graph, logger)
    path = work.onnx if work.calibration is None else int8.with_rounding_nodes(work, for_tensor_rt=True)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(parser.get_error(0))
    # HWC8 pads three channels to eight, which need not pay, so the builder may keep NCHW.
    graph.get_input(0).allowed_formats = 1 << int(tensorrt.TensorFormat.HWC8) | 1 << int(tensorrt.TensorFormat.LINEAR)
    plan = builder.build_serialized_network(graph, builder.create_builder_config())
    if plan is None:
        raise RuntimeError("TensorRT could not build the network")
    return tensorrt.Runtime(logger).deserialize_cuda_engine(plan)


def tensor_rt(work: Work) -> Call:
    import tensorrt

    engine, images = _tensor_rt_engine(work), work.images
    if engine.get_tensor_format(INPUT) == tensorrt.TensorFormat.HWC8:
        images = functional.pad(images.permute(0, 2, 3, 1), (0, -images.shape[1] % 8)).contiguous()
    context, embeddings = engine.create_execution_context(), work.blank_embeddings()

    def enqueue() -> Tensor:
        context.set_tensor_address(INPUT, images.data_ptr())
        context.set_tensor_address(OUTPUT, embeddings.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT could not run the network")
        return embeddings

    return Replay(enqueue)


@dataclass(frozen=True)
class Peer:
    title: str
    start: Callable[[Work], Call]
    modules: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")
    # It may take a lower precision, so its distance from fp32 is shown and not judged.
    chooses_precision: bool = False

    def missing_module(self) -> str | None:
        return next((module for module in self.modules if importlib.util.find_spec(module) is None), None)


PEERS = {
    "eager": Peer("PyTorch eager", eager),
    "channels-last": Peer("eager, NHWC", lambda work: eager(work.channels_last())),
    "compile": Peer("torch.compile", compiled),
    "max-autotune": Peer("max-autotune", partial(compiled, mode="max-autotune-no-cudagraphs")),
    "onnxruntime": Peer("ONNX Runtime", onnx_runtime, ("onnx", "onnxruntime")),
    "openvino": Peer("OpenVINO", open_vino, ("onnx", "openvino"), ("cpu",)),
    "openvino-default": Peer(
        "OpenVINO as is", partial(open_vino, in_fp32=False), ("onnx", "openvino"), ("cpu",), chooses_precision=True
    ),
    "tensorrt": Peer("TensorRT", tensor_rt, ("onnx", "tensorrt"), ("cuda",)),
}
# ONNX Runtime has no 8-bit convolution on a GPU.
INT8_PEERS = {
    "onnxruntime": replace(PEERS["onnxruntime"], devices=("cpu",)),
    "openvino": replace(PEERS["openvino"], modules=("onnx", "openvino", "nncf")),
    "openvino-default": replace(PEERS["openvino-default"], modules=("onnx", "openvino", "nncf")),
    "tensorrt": replace(PEERS["tensorrt"], modules=("onnx", "onnxruntime", "tensorrt")),
}
