"""Saving and loading under ``shapes_only``. Only shapes are written, and only shapes are read."""

import io
import json
import os
import sys
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from harness import stand_ins
from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim import checkpoints
from harness.sim.memory import values
from harness.sim.torch_api.shapes_only import host

_ZIP = b"PK\x03\x04"
_SAFETENSORS_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_SAFETENSORS_NAMES = {dtype: name for name, dtype in _SAFETENSORS_FLOATS.items()} | {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def _reduce(original: Any, tensor: Tensor, /, *args: Any) -> Any:
    if type(tensor) is Tensor and stand_ins.lacks_values(tensor):
        return stand_ins.reduce(tensor)
    return original(tensor, *args)


def _send(original: Any, tensor: Tensor) -> Any:
    """Send a copy to another process, where torch would share the memory."""
    return tensor.__reduce_ex__(4) if stand_ins.lacks_values(tensor) else original(tensor)


def _open_writer(original: Any, target: Any) -> Any:
    is_path = isinstance(target, str | os.PathLike)
    return original(checkpoints.for_writing(os.fspath(target)) if is_path else target)


def _save(original: Any, obj: Any, archive: Any, /, *args: Any, **kwargs: Any) -> Any:
    archive.write_record(checkpoints.MARK, "1", 1)  # first, so that it is in the file's head
    return original(obj, archive, *args, **kwargs)


class _Archive:
    """A file of ``torch.save``, whose big records of floats are not read."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        dtype = sys._getframe(1).f_locals["dtype"]  # which torch.load does not pass on
        if not (values.is_float(dtype) and values.is_too_big(nbytes, dtype)):
            return self._archive.get_storage_from_record(name, nbytes, kind)
        return host.missing_like(torch.empty(nbytes, dtype=torch.uint8, device="meta"))


def _load(original: Any, archive: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(_Archive(archive), *args, **kwargs | {"overall_storage": None})


# safetensors. Its format has no way to leave data out, so such a file is one of torch.save.


class _Slice:
    """What ``get_slice`` returns."""

    def __init__(self, tensor: Tensor, device: Any) -> None:
        self._tensor, self._device = tensor, device

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return _SAFETENSORS_NAMES[self._tensor.dtype]

    def __getitem__(self, key: Any) -> Tensor:
        return self._tensor[key].to(self._device, copy=True, memory_format=torch.contiguous_format)


class _SafetensorsFile:
    """What ``safe_open`` returns. The real one serves a real file's small tensors."""

    def __init__(self, original: Any, path: str, device: Any, options: dict[str, Any]) -> None:
        self._device, self._real = device, None
        self._tensors: dict[str, Tensor] = {}  # on the meta device, for a real file
        with open(path, "rb") as file:
            if (head := file.read(8)).startswith(_ZIP):
                file.seek(0)  # given the path, torch would hand it back to safetensors
                saved = torch.load(file, map_location="cpu", weights_only=True)
                self._tensors, self._metadata = saved["tensors"], saved["metadata"]
                return
            self._real = original(path, "pt", device, **options)
            header = json.loads(file.read(int.from_bytes(head, "little")))
        self._metadata = header.pop("__metadata__", None)
        for name, entry in header.items():
            if (dtype := _SAFETENSORS_FLOATS.get(entry["dtype"])) is not None:
                meta = torch.empty(entry["shape"], dtype=dtype, device="meta")
                if values.is_too_big(meta.nbytes, dtype):
                    self._tensors[name] = meta

    def __enter__(self) -> "_SafetensorsFile":
        return self

    def __exit__(self, *details: object) -> None:
        if self._real is not None:
            self._real.__exit__(*details)

    def keys(self) -> list[str]:
        return sorted(self._tensors) if self._real is None else list(self._real.keys())

    offset_keys = keys

    def metadata(self) -> Any:
        return self._metadata

    def get_slice(self, name: str) -> Any:
        if name not in self._tensors and self._real is not None:
            return self._real.get_slice(name)
        tensor = self._tensors[name]
        return _Slice(host.missing_like(tensor) if tensor.is_meta else tensor, self._device)

    def get_tensor(self, name: str) -> Any:
        if name not in self._tensors and self._real is not None:
            return self._real.get_tensor(name)
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.keys()}


def _patch_safe_open(module: Any) -> None:
    @wrap(module, "safe_open")
    def safe_open(
        original: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any
    ) -> Any:
        path = checkpoints.for_reading(os.fspath(filename))
        if framework not in ("pt", "torch", "pytorch"):
            return original(path, framework, device, **options)
        return _SafetensorsFile(original, path, device or "cpu", options)

    if (for_torch := sys.modules.get("safetensors.torch")) is not None:
        vars(for_torch)["safe_open"] = module.safe_open


def _patch_safetensors(module: Any) -> None:
    def save_shapes(tensors: Any, metadata: Any, target: Any) -> bool:
        if has_any := any(map(stand_ins.lacks_values, tensors.values())):
            on_host = {name: each.detach().cpu() for name, each in tensors.items()}
            torch.save({"tensors": on_host, "metadata": metadata}, target)
        return has_any

    @wrap(module, "save_file")
    def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        if not save_shapes(tensors, metadata, filename):
            marked = {**(metadata or {}), checkpoints.MARK: "1"}
            original(tensors, checkpoints.for_writing(os.fspath(filename)), marked)

    @wrap(module, "save")
    def save(original: Any, tensors: Any, metadata: Any = None) -> Any:
        if save_shapes(tensors, metadata, buffer := io.BytesIO()):
            return buffer.getvalue()
        return original(tensors, {**(metadata or {}), checkpoints.MARK: "1"})

    @wrap(module, "load")
    def load(original: Any, data: bytes) -> Any:
        if data.startswith(_ZIP):
            return torch.load(io.BytesIO(data), weights_only=True)["tensors"]
        return original(data)


def install() -> None:
    torch.serialization.add_safe_globals(
        [stand_ins.saved_under_shapes_only, stand_ins.saved_tensor]
    )
    wrap(Tensor, "__reduce_ex__")(_reduce)
    wrap(reductions, "reduce_tensor")(_send)
    reductions.init_reductions()  # which registers it with the pickler again
    wrap(torch.serialization, "_open_zipfile_writer")(_open_writer)
    wrap(torch.serialization, "_save")(_save)
    wrap(torch.serialization, "_load")(_load)
    once_imported("safetensors", _patch_safe_open)
    once_imported("safetensors.torch", _patch_safetensors)
