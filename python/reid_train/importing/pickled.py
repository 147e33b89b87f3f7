"""Reads both of `torch.save`'s formats without importing or calling anything that the file names.

PyTorch's own safe loader refuses whole modules and NumPy scalars, which published checkpoints hold.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoint import WRAPPER_KEYS, damaged
from ..errors import InputError

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
TENSOR_MAKERS = ("_rebuild_tensor", "_rebuild_tensor_v2")
PARAMETER_MAKERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter")


class Inert:
    """Stands for any class or function, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> "Inert":
        return self

    __setitem__ = append = extend = add = __call__


class Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # for Python 2's strings
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else type(name, (Inert,), {})

    def persistent_load(self, identity: Any) -> Any:
        kind, stand_in, key, *rest = identity
        if kind == "module":  # a class, with its source text
            return stand_in
        if any(rest[2:]):
            raise ValueError("it holds views of storages, from before PyTorch 0.4")
        return self.storages.setdefault(key, Storage(key, STORAGE_TYPES[stand_in.__name__]))


def _read_zip(path: Path) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        if f"{folder}/constants.pkl" in archive.namelist():
            raise InputError(f"{path}: a TorchScript archive, which is code; save the model's state_dict() instead")
        unpickler = InertUnpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")))
        return unpickler.load(), {key: archive.read(f"{folder}/data/{key}") for key in unpickler.storages}


def _read_legacy(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    if InertUnpickler(file).load() != LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    for _ in ("version", "system"):
        InertUnpickler(file).load()
    unpickler = InertUnpickler(file)
    content, data = unpickler.load(), {}
    for key in InertUnpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.storages[key].dtype.itemsize
        data[key] = file.read(size)
        if len(data[key]) < size:
            raise EOFError("it ends early")
    return content, data


def _members(value: Any) -> dict[Any, Any] | None:
    """A dictionary's items, or a module's parameters, buffers and children."""
    if isinstance(value, Inert) and isinstance(value.state, dict) and "_modules" in value.state:
        return {**value.state["_parameters"], **value.state["_buffers"], **value.state["_modules"]}
    return value if isinstance(value, dict) else None


def _tensors(members: dict[Any, Any], data: dict[str, bytes], prefix: str = "") -> dict[str, Tensor]:
    """Every tensor, by its dotted name. Other values, such as an epoch's number, are left out."""
    found = {}
    for name, value in members.items():
        if type(value).__name__ in PARAMETER_MAKERS:
            value = value.arguments[0]
        if type(value).__name__ in TENSOR_MAKERS:
            storage, offset, shape, strides, *_ = value.arguments
            stored = bytearray(data[storage.key])
            flat = torch.frombuffer(stored, dtype=storage.dtype) if stored else torch.empty(0)
            found[f"{prefix}{name}"] = flat.as_strided(shape, strides, offset).clone()
        elif (inner := _members(value)) is not None:
            found |= _tensors(inner, data, f"{prefix}{name}.")
    return found


def read_pickled_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a state dict or a whole module, at the top of the file or in a trainer's dictionary."""
    with path.open("rb") as file:
        try:
            content, data = _read_zip(path) if file.peek(2).startswith(b"PK") else _read_legacy(file)
            for key in ("model_state_dict", *WRAPPER_KEYS):
                if isinstance(content, dict) and _members(content.get(key)):
                    content = content[key]
            return _tensors(_members(content) or {}, data)
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise damaged(path, error) from error
