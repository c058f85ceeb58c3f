"""Sets up logging to standard error. A slow reader of the log never blocks the event loop."""

import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

MAX_WAITING_LINES = 10_000
FLUSH_SECONDS = 2


class LineSink(logging.Handler):
    """Queues lines for a writer thread. When the queue is full, new lines are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: queue.Queue[str | None] = queue.Queue(MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self.dropped += 1

    def stop(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=FLUSH_SECONDS)
            self._writer.join(FLUSH_SECONDS)

    def _write(self) -> None:
        # Bypass sys.stderr: a thread that blocks while holding its lock would keep Python from exiting.
        while (line := self._lines.get()) is not None:
            data = (line + "\n").encode(errors="backslashreplace")
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            except OSError:
                self.dropped += 1


@contextmanager
def logging_to_stderr(style: str, level: int = logging.INFO) -> Iterator[LineSink]:
    console = style == "console" or (style == "auto" and sys.stderr.isatty())
    stamp = structlog.processors.TimeStamper("%H:%M:%S" if console else "iso", utc=not console)
    shared: list[Processor] = [structlog.stdlib.add_log_level, stamp]
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), sort_keys=False, repr_native_str=True, pad_event_to=0
        )
        if console
        else structlog.processors.JSONRenderer()
    )
    sink = LineSink(sys.stderr.fileno())
    sink.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*shared, _hide_exception_text],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, renderer],
        )
    )
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    root = logging.getLogger()
    root.addHandler(sink)
    logging.getLogger("driftgate").setLevel(level)
    try:
        yield sink
    finally:
        root.removeHandler(sink)
        sink.stop()


def _hide_exception_text(logger: Any, method: str, event: EventDict) -> EventDict:
    """A library's exception may quote a request's headers or body, so only its type is logged."""
    if error := event.pop("exc_info", None):
        event["error"] = error[0].__name__ if error[0] else None
    event["event"] = ascii(str(event["event"]).partition("\n")[0])[1:-1]
    return event
