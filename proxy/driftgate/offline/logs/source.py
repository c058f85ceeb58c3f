"""A log's bytes, from a file or standard input, unpacked if they are gzip."""

import gzip
import os
import zlib
from contextlib import suppress
from io import BufferedReader

from driftgate.offline.logs.record import Problem, RecordError

CHUNK_BYTES = 1 << 16


class Source:
    def __init__(self, stream: BufferedReader) -> None:
        self._stream = stream
        self._size = 0  # stays 0 for a pipe
        with suppress(OSError):
            self._size = os.fstat(stream.fileno()).st_size if stream.seekable() else 0
        # A pipe may have delivered only the first of gzip's two magic bytes so far.
        packed = stream.peek(2)[:2] in (b"\x1f\x8b", b"\x1f")
        self._gzip = gzip.GzipFile(fileobj=stream, mode="rb") if packed else None
        self.error: RecordError | None = None  # why the bytes ended early

    def read(self) -> bytes:
        """The next chunk of bytes, which is empty at the end."""
        try:
            return (self._gzip or self._stream).read1(CHUNK_BYTES)
        except EOFError:
            self.error = RecordError(Problem.CUT_OFF, "The gzip data stops before its end.")
        except (gzip.BadGzipFile, zlib.error):
            self.error = RecordError(Problem.DAMAGED, "The gzip data is damaged at or before this line.")
        return b""

    def progress(self, buffered: int) -> float | None:
        """The share of the file that was read, less the bytes that the caller has `buffered` but not used."""
        if not self._size:
            return None
        return min(1.0, (self._stream.tell() - (0 if self._gzip else buffered)) / self._size)
