"""The engine's peers, each set up at its best for one batch size: in fp32 on the CPU, and in fp16 on a GPU."""

import copy
import importlib.util
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

# Runs the network on an input that is already on its device, and waits for it.
Call = Callable[[], Tensor]


@dataclass
class Work:
    network: nn.Module
    images: Tensor
    threads: int
    scratch: Path

    @staticmethod
    def on(device: str, network: nn.Module, images: Tensor, threads: int, scratch: Path) -> "Work":
        precision = torch.float16 if device == "cuda" else torch.float32
        return Work(
            copy.deepcopy(network).to(device, precision), images.to(device, precision).contiguous(), threads, scratch
        )

    def channels_last(self) -> "Work":
        network = copy.deepcopy(self.network).to(memory_format=torch.channels_last)
        return replace(self, network=network, images=self.images.contiguous(memory_format=torch.channels_last))

    @cached_property
    def onnx(self) -> Path:
        """With a fixed batch size, which suits every runtime best."""
        path = self.scratch / "network.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.network, (self.images,), path, input_names=["images"], output_names=["embeddings"], dynamo=False
            )
        return path

    def awaited(self, embeddings: Tensor) -> Tensor:
        if self.images.is_cuda:
            torch.cuda.synchronize()
        return embeddings


def eager(work: Work) -> Call:
    torch.backends.cudnn.benchmark = True
    return lambda: work.awaited(work.network(work.images))


def compiled(work: Work) -> Call:
    """Channels last; frozen weights, which lets it pack them and fold constants; and CUDA graphs."""
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    work = work.channels_last()
    options = {"freezing": True, "triton.cudagraphs": work.images.is_cuda}
    network = torch.compile(work.network, fullgraph=True, dynamic=False, options=dict(options))
    return lambda: work.awaited(network(work.images))


def onnx_runtime(work: Work) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = work.threads
    device = work.images.device.type
    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise ModuleNotFoundError(provider)
    session = onnxruntime.InferenceSession(work.onnx, options, providers=[provider])
    binding = session.io_binding()
    images = onnxruntime.OrtValue.ortvalue_from_numpy(work.images.cpu().numpy(), device)

    def call() -> Tensor:
        binding.bind_ortvalue_input("images", images)
        binding.bind_output("embeddings")
        session.run_with_iobinding(binding)
        return torch.from_numpy(binding.copy_outputs_to_cpu()[0])

    return call


def open_vino(work: Work) -> Call:
    # It would report usage on import. Without that module it keeps quiet.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": work.threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(work.onnx, "CPU", settings).create_infer_request()
    images = work.images.numpy()
    return lambda: torch.from_numpy(request.infer([images], share_inputs=True)[0])


def tensor_rt(work: Work) -> Call:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    graph = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(graph, logger)
    if not parser.parse_from_file(str(work.onnx)):
        raise RuntimeError(parser.get_error(0))
    engine = tensorrt.Runtime(logger).deserialize_cuda_engine(
        builder.build_serialized_network(graph, builder.create_builder_config())
    )
    context, images = engine.create_execution_context(), work.images
    embeddings, stream = torch.empty_like(work.network(work.images)), torch.cuda.Stream()

    def call() -> Tensor:
        context.set_tensor_address("images", images.data_ptr())
        context.set_tensor_address("embeddings", embeddings.data_ptr())
        context.execute_async_v3(stream.cuda_stream)
        return work.awaited(embeddings)

    return call


@dataclass(frozen=True)
class Peer:
    title: str
    start: Callable[[Work], Call]
    modules: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")

    def missing_module(self) -> str | None:
        return next((module for module in self.modules if importlib.util.find_spec(module) is None), None)


PEERS = {
    "eager": Peer("PyTorch eager", eager),
    "channels-last": Peer("eager, NHWC", lambda work: eager(work.channels_last())),
    "compile": Peer("torch.compile", compiled),
    "onnxruntime": Peer("ONNX Runtime", onnx_runtime, ("onnx", "onnxruntime")),
    "openvino": Peer("OpenVINO", open_vino, ("onnx", "openvino"), ("cpu",)),
    "tensorrt": Peer("TensorRT", tensor_rt, ("onnx", "tensorrt"), ("cuda",)),
}
