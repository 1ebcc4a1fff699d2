"""Keeping a run under ``shapes_only`` from harming real checkpoints. It uses no torch.

The program's own rotation may ask to overwrite, rename or delete one. That is left undone, with a
note, and the program goes on. What it meant to write there goes to the run's private folder, where
its later reads find it.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable
from typing import Any

MARK = "saved-under-shapes-only"  # in the head of each file of tensors that such a run writes
_HEAD_BYTES = 4096
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # of torch.save's older format
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".distcp", ".safetensors", ".gguf", ".npz", ".h5")
_COMPANIONS = (".json", ".yaml", ".yml", ".pkl", ".model", ".jinja", ".metadata")
_WRITING = os.O_WRONLY | os.O_RDWR
_open, _remove = io.open, os.remove
_folder = ""
_spared: set[str] = set()


def is_real(path: str) -> bool:
    """Tell whether a path is a real checkpoint, a part of one, or a folder that holds one."""
    if os.path.isdir(path):
        files = (os.path.join(root, name) for root, _, names in os.walk(path) for name in names)
        return any(map(_holds_weights, files))
    if not os.path.isfile(path) or _is_ours(path):
        return False
    folder, name = os.path.split(os.path.realpath(path))
    if name.startswith("latest"):  # as DeepSpeed and Megatron point to the one to resume from
        return _holds_weights(path) or is_real(folder)
    if name.endswith(_COMPANIONS):
        return any(_holds_weights(each.path) for each in list(os.scandir(folder)))
    return _holds_weights(path)


def _holds_weights(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with _open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return path.endswith(_WEIGHTS)
    is_torchs = (head.startswith(b"PK") and b"/data.pkl" in head[:400]) or _TORCH_MAGIC in head[:32]
    is_named_so = bool(head) and path.endswith(_WEIGHTS) and not _is_ours(path)
    return MARK.encode() not in head and (is_torchs or is_named_so)


def _diverted(path: str) -> str:
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
    return os.path.join(_folder, name)


def _is_ours(path: str) -> bool:
    return os.path.exists(_diverted(path) + ".made")


def _note_made(path: str) -> None:
    """Remember a new file that could later be taken for a real one by its name."""
    name = os.path.basename(path)
    if name.endswith((*_WEIGHTS, *_COMPANIONS)) or name.startswith("latest"):
        with contextlib.suppress(OSError):  # this process has outlived the run
            _open(_diverted(path) + ".made", "wb").close()


def spares(action: str, path: str) -> bool:
    """Tell whether the path must be left alone, and say so once."""
    if _is_our_link(path) or not is_real(path):
        return False
    if (full := os.path.abspath(path)) not in _spared:
        _spared.add(full)
        note = f"shapes-only: {full} is a real checkpoint or part of one, so it was not {action}."
        print(note, file=sys.stderr, flush=True)
    return True


def _is_our_link(path: str) -> bool:
    return os.path.islink(path) and os.path.exists(_link_note(path))


def _link_note(path: str) -> str:
    name = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:32]
    return os.path.join(_folder, f"{name}.link")


def for_writing(path: str) -> str:
    if not os.path.exists(path):
        _note_made(path)
    elif not os.path.isdir(path) and spares("overwritten", os.path.realpath(path)):
        _open(os.path.join(_folder, "any"), "wb").close()
        return _diverted(path)
    return path


def for_reading(path: str) -> str:
    has_any = os.path.exists(os.path.join(_folder, "any"))
    return diverted if has_any and os.path.exists(diverted := _diverted(path)) else path


def _name(path: Any, descriptor: int | None = None) -> str | None:
    """None for what is no path, such as a descriptor."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    name = os.fsdecode(path)
    return name if descriptor is None else os.path.join(f"/proc/self/fd/{descriptor}", name)


def _redirect(path: Any, is_write: bool, keeps_content: bool, descriptor: int | None = None) -> Any:
    if (name := _name(path, descriptor)) is None:
        return path
    target = for_writing(name) if is_write else for_reading(name)
    if target != name and keeps_content and is_write and not os.path.exists(target):
        with _open(name, "rb") as source, _open(target, "wb") as copy:
            shutil.copyfileobj(source, copy)
    return path if target == name else target


def _open_file(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if "opener" not in kwargs:
        file = _redirect(file, bool({*mode} & {*"wax+"}), "w" not in mode)
    return original(file, mode, *args, **kwargs)


def _open_descriptor(original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    if not flags & os.O_DIRECTORY:
        path = _redirect(path, bool(flags & _WRITING), not flags & os.O_TRUNC, kwargs.get("dir_fd"))
    return original(path, flags, *args, **kwargs)


def _delete(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if (name := _name(path, kwargs.get("dir_fd"))) is None:
        original(path, *args, **kwargs)
    elif _is_our_link(name):
        _remove(name)
    elif not spares("deleted", name):
        original(path, *args, **kwargs)


def _truncate(original: Any, path: Any, length: int) -> None:
    if (name := _name(path)) is None or not spares("truncated", name):
        original(path, length)


def _make_folder(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """The program may make a folder again that it believes gone."""
    if os.path.abspath(os.fsdecode(path)) not in _spared:
        original(path, *args, **kwargs)


def _move(original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    source, target = _name(src, kwargs.get("src_dir_fd")), _name(dst, kwargs.get("dst_dir_fd"))
    assert source is not None and target is not None
    if spares("renamed", source):
        if not os.path.lexists(target):  # so that the program finds it under its new name
            os.symlink(os.path.realpath(source), target)
            _open(_link_note(target), "wb").close()
    elif not spares("replaced", target):
        is_ours = _is_ours(source) or not os.path.exists(target)
        is_link = _is_our_link(source)
        original(src, dst, **kwargs)
        if is_link:
            _open(_link_note(target), "wb").close()
        elif is_ours:
            _note_made(target)
    elif os.path.isfile(source) and os.path.isfile(target):
        shutil.move(source, for_writing(target))


_GUARDS: dict[Callable[..., Any], list[tuple[Any, str]]] = {
    _open_file: [(builtins, "open"), (io, "open")],
    _open_descriptor: [(os, "open")],
    _delete: [(os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")],
    _truncate: [(os, "truncate")],
    _make_folder: [(os, "mkdir")],
    _move: [(os, "rename"), (os, "replace")],
}


class _Guarded:
    """Stands for a built-in function, so unlike one of Python's it is no method in a class."""

    def __init__(self, guard: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original)
        self._guard, self._original = guard, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._guard(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


def install(folder: str) -> None:
    """Guard Python's functions for files."""
    global _folder
    is_first, _folder = not _folder, folder
    accessor = getattr(pathlib, "_normal_accessor", None)  # Python 3.10's has copies of them
    for guard, places in _GUARDS.items() if is_first else ():
        for owner, name in places:
            setattr(owner, name, guarded := _Guarded(guard, original := getattr(owner, name)))
            if original in os.supports_dir_fd:
                os.supports_dir_fd.add(guarded)
            if getattr(accessor, name, None) is original:
                setattr(accessor, name, guarded)
