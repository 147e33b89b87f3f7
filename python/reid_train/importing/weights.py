"""A checkpoint's tensors, handed out with checks, and the settings files beside them."""

import json
import re
from pathlib import Path

from huggingface_hub import snapshot_download
from torch import Tensor

from ..checkpoint import check_tensor, read_checkpoint, refuse_unused
from ..errors import InputError
from ..export import Json
from .pickled import read_pickled_tensors

HUB_PREFIX = "hf:"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors", "pytorch_model.bin")
# DataParallel's and torch.compile's.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
# Classifiers, and what else only training reads.
TRAINING_ONLY = re.compile(
    r"(heads\.)?classifier(_\d|_proj)?\b.*|heads\.weight|(base\.)?(fc|head|last_linear)\.(weight|bias)"
    r"|(text_encoder|prompt_learner)\..*"
    r"|(\w+\.)?(pooler\.dense\..*|embeddings\.mask_token)|.*num_batches_tracked"
)


def locate(source: str) -> Path:
    """The weights that a file's name, a folder's or `hf:OWNER/REPO` stands for."""
    path = Path(source)
    if source.startswith(HUB_PREFIX):
        try:
            wanted = ["*config.json", "model.safetensors", "adapter_model.*"]
            path = Path(snapshot_download(source.removeprefix(HUB_PREFIX), allow_patterns=wanted))
        except Exception as error:  # the hub's errors share no base
            raise InputError(f"{source}: cannot download it: {' '.join(str(error).split())}") from error
    if path.is_dir():
        if found := [path / name for name in WEIGHT_FILES if (path / name).is_file()]:
            return found[0]
        raise InputError(f"{source}: holds none of {', '.join(WEIGHT_FILES)}; name the checkpoint's file")
    if not path.is_file():
        raise InputError(f"{source}: no such file or folder")
    return path


class Weights:
    """Remembers which tensors were taken, so that none is passed over in silence."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() == ".onnx":
            raise InputError(f"{path}: ONNX needs no import; give it to `reid-engine convert`, or to -m")
        tensors, metadata = (
            read_checkpoint(path) if path.suffix.lower() == ".safetensors" else (read_pickled_tensors(path), {})
        )
        if "graph" in metadata:
            raise InputError(f"{path}: this is one of the engine's models already")
        if not tensors:
            raise InputError(f"{path}: holds no state dict or module")
        self.path = path
        self.tensors = {WRAPPERS.sub("", name): value for name, value in tensors.items()}
        self.taken: set[str] = set()

    def has(self, pattern: str) -> bool:
        """Whether a name starts with this regular expression. A stray batch counter does not count."""
        return any(re.match(pattern, name) for name in self.tensors if not name.endswith("num_batches_tracked"))

    def count(self, prefix: str) -> int:
        """One more than the highest N among the names `prefix.N.…`."""
        numbered = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self.tensors)
        return max((int(match[1]) + 1 for match in numbered if match), default=0)

    def take(self, name: str, *shape: int | None, fitting: str | None = None) -> Tensor:
        """In fp32. None stands for any length; `fitting` names what the lengths came from."""
        value = check_tensor(self.tensors, name, shape, self.path, fitting)
        if not value.is_floating_point():
            raise InputError(f"{self.path}: tensor {name} is {value.dtype}; quantised weights are not supported")
        self.taken.add(name)
        return value.float()

    def pair(self, layer: str, length: int, fitting: str | None = None) -> tuple[Tensor, Tensor]:
        weight, bias = (self.take(f"{layer}.{field}", length, fitting=fitting) for field in ("weight", "bias"))
        return weight, bias

    def pass_over(self, *prefixes: str) -> None:
        """For layers that a network holds and never runs."""
        self.taken.update(name for name in self.tensors if name.startswith(prefixes))

    def require_all_taken(self) -> None:
        refuse_unused(
            [name for name in self.tensors.keys() - self.taken if not TRAINING_ONLY.fullmatch(name)], self.path
        )

    def beside(self, name: str) -> Json:
        """A JSON file in the same folder, or nothing if there is none."""
        path = self.path.with_name(name)
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise InputError(f"{path}: not JSON: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{path}: expected a JSON object")
        return content
