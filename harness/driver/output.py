"""Where the ranks' output goes."""

import codecs
import collections
import sys
from typing import Protocol

_KEPT_BYTES = 1 << 19  # of each end of one stream
_LONGEST_LINE = 1 << 16


class Output(Protocol):
    def write(self, rank: int, stream: str, data: bytes) -> None: ...

    def flush(self) -> None: ...


class LiveOutput:
    """Prints whole lines as they come, each behind its rank."""

    def __init__(self) -> None:
        self._partial: dict[tuple[int, str], str] = collections.defaultdict(str)
        self._decoders: dict[tuple[int, str], codecs.IncrementalDecoder] = collections.defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def write(self, rank: int, stream: str, data: bytes) -> None:
        key = rank, stream
        *lines, rest = (self._partial[key] + self._decoders[key].decode(data)).split("\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], ""
        self._partial[key] = rest
        _print(rank, stream, lines)

    def flush(self) -> None:
        for (rank, stream), rest in self._partial.items():
            if rest:
                _print(rank, stream, [rest])
        self._partial.clear()


def _print(rank: int, stream: str, lines: list[str]) -> None:
    text = "".join(f"[rank {rank}] {line}\n" for line in lines)
    target = getattr(sys, stream)
    encoding = getattr(target, "encoding", None) or "utf-8"
    target.write(text.encode(encoding, "backslashreplace").decode(encoding))
    target.flush()


class KeptOutput:
    """Keeps the start and the end of each stream, so that a flood cannot fill the memory."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, str], bytearray] = collections.defaultdict(bytearray)
        self._cut: collections.Counter[tuple[int, str]] = collections.Counter()

    def write(self, rank: int, stream: str, data: bytes) -> None:
        kept = self._kept[rank, stream]
        kept += data
        if (excess := len(kept) - 2 * _KEPT_BYTES) > 0:
            del kept[_KEPT_BYTES : _KEPT_BYTES + excess]
            self._cut[rank, stream] += excess

    def flush(self) -> None:
        """Do nothing, since ``take`` hands it all over."""

    def take(self) -> dict[tuple[int, str], str]:
        texts = {}
        for key, kept in sorted(self._kept.items()):
            if self._cut[key]:
                kept[_KEPT_BYTES:_KEPT_BYTES] = b"\n... [%d bytes cut] ...\n" % self._cut[key]
            texts[key] = kept.decode(errors="replace")
        self._kept.clear()
        self._cut.clear()
        return texts
