"""`--capture`: every generation request as a line of a replayable log, written by a thread of its own."""

import logging
import os
import queue
import stat
import threading
import time
from contextlib import suppress
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from driftgate.core.config import ConfigError
from driftgate.core.wire.capture import capture_line
from driftgate.core.wire.encoding import decoded_body

MAX_WAITING_BYTES = 64 << 20
FLUSH_SECONDS = 5

_OVERHEAD_BYTES = 256


class _PrivateFiles(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        """Open the file for its owner only, as it holds prompts. End any line that a failed write cut off."""
        descriptor = os.open(self.baseFilename, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        file = os.fdopen(descriptor, "a", encoding="utf-8")
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
            os.fchmod(descriptor, 0o600)
        if (size := status.st_size) and os.pread(descriptor, 1, size - 1) != b"\n":
            file.write("\n")
        return file

    def handleError(self, record: logging.LogRecord) -> None:
        stream, self.stream = self.stream, None
        with suppress(OSError, AttributeError):
            stream.close()  # type: ignore[union-attr]
        raise OSError("the capture could not be written")


class Capture:
    def __init__(self, path: Path, max_bytes: int, older_files: int) -> None:
        try:
            self._files = _PrivateFiles(path, maxBytes=max_bytes, backupCount=older_files)
        except OSError as error:
            raise ConfigError(f"--capture: {path} cannot be opened: {error.strerror}") from error
        self._waiting: queue.SimpleQueue[tuple[float, str, bytes, str] | None] = queue.SimpleQueue()
        # Each counter has one thread that writes it, so none needs a lock.
        self._bytes_in = self._bytes_out = self._shed = self._failed = self._written = 0
        self._writer = threading.Thread(target=self._write, name="capture", daemon=True)
        self._writer.start()

    def state(self, dropped_before: int = 0) -> dict[str, int]:
        return {"written": self._written, "dropped": dropped_before + self._shed + self._failed}

    def add(self, api: str, body: bytes, encoding: str) -> None:
        size = len(body) + _OVERHEAD_BYTES
        if self._bytes_in - self._bytes_out + size > MAX_WAITING_BYTES:
            self._shed += 1
            return
        self._bytes_in += size
        self._waiting.put((time.time(), api, body, encoding))

    def close(self) -> None:
        """Blocks until the waiting requests are written, or for `FLUSH_SECONDS`."""
        self._waiting.put(None)
        self._writer.join(FLUSH_SECONDS)

    def _write(self) -> None:
        while (request := self._waiting.get()) is not None:
            arrival, api, body, encoding = request
            try:
                line = capture_line(arrival, api, decoded_body(body, encoding, MAX_WAITING_BYTES))
                self._files.emit(logging.makeLogRecord({"msg": line.decode()}))
                self._written += 1
            except (OSError, ValueError, RecursionError):
                self._failed += 1
            self._bytes_out += len(body) + _OVERHEAD_BYTES
        self._files.close()
