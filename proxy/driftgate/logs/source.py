"""A log's bytes, from a file or standard input, unpacked if they are gzip."""

import gzip
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, cast

from driftgate.logs.record import RecordError

CHUNK_BYTES = 1 << 16


class _Counted:
    """Counts what is read from a stream, and shows its first two bytes beforehand, even from a pipe."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self._stream = stream
        self.start = stream.read(2)
        self.count = 0

    def read(self, size: int) -> bytes:
        start, self.start = self.start[:size], self.start[size:]
        return self._count(start + self._stream.read(size - len(start)))

    def read1(self, size: int) -> bytes:
        return self.read(len(self.start)) if self.start else self._count(self._stream.read1(size))

    def _count(self, data: bytes) -> bytes:
        self.count += len(data)
        return data


class Source:
    def __init__(self, stream: BufferedIOBase) -> None:
        self._size = _size(stream)
        self._raw = _Counted(stream)
        packed = self._raw.start == b"\x1f\x8b"
        self._gzip = gzip.GzipFile(fileobj=cast(BinaryIO, self._raw), mode="rb") if packed else None
        self.fault: RecordError | None = None  # why the bytes ended early

    def read(self) -> bytes:
        """The next bytes, or none at the end."""
        if self._gzip is None:
            return self._raw.read1(CHUNK_BYTES)
        try:
            return self._gzip.read1(CHUNK_BYTES)
        except EOFError:
            self.fault = RecordError("cut_off", "The gzip data stops before its end.")
        except (gzip.BadGzipFile, zlib.error):
            self.fault = RecordError("damaged", "The gzip data is damaged at or before this line.")
        return b""

    def progress(self, unread: int) -> float | None:
        """The share of the file behind a reader that still holds `unread` bytes."""
        if not self._size:
            return None
        return min(1.0, (self._raw.count - (0 if self._gzip else unread)) / self._size)


@contextmanager
def open_source(path: str | Path) -> Iterator[Source]:
    if path == "-":
        yield Source(cast(BufferedIOBase, sys.stdin.buffer))
    else:
        with Path(path).open("rb") as stream:
            yield Source(stream)


def _size(stream: BufferedIOBase) -> int | None:
    try:
        status = os.fstat(stream.fileno())
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
