"""From a file to its requests."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from driftgate.config import ConfigError
from driftgate.logs.record import Logged, Unusable
from driftgate.wire.jsontext import parse_object


def read_log(path: str | Path, *, body_field: str | None = None) -> Iterator[Logged | Unusable]:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as stream:
            for line, data in enumerate(stream, 1):
                if not data.strip():
                    continue
                record = parse_object(data)
                if record is None:
                    yield Unusable(line, "not_json", "The line is not a JSON object.")
                elif "driftgate_capture" in record:
                    yield Logged(line, record["endpoint"], record["body"], record["time"], None)
                elif "messages" in record or "prompt" in record:
                    yield Logged(line, "chat" if "messages" in record else "completions", record, None, None)
                else:
                    yield Unusable(line, "not_generation", "The record has neither messages nor a prompt.")
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from error
