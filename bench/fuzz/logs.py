"""Every log reader. Only ConfigError may come out, and the size of the reads changes nothing."""

import gzip
import io
import math
import sys
from pathlib import Path
from unittest.mock import patch

from driftgate.core.apis import PATHS
from driftgate.core.config import ConfigError
from driftgate.core.wire.jsontext import dump, parse_object
from driftgate.offline.logs import LoggedRequest, read_log, source

SAMPLES = Path(__file__).parents[2] / "tests" / "data" / "logs"


def seeds() -> list[bytes]:
    samples = [path.read_bytes() for path in sorted(SAMPLES.iterdir())]
    return [*samples, gzip.compress(samples[1], mtime=0)]


def check(data: bytes) -> None:
    whole = _read(data, source.CHUNK_BYTES)
    if not data.startswith(b"\x1f\x8b"):  # how much comes out of damaged gzip does depend on the reads
        assert _read(data, 7 + len(data) % 64) == whole


def _read(data: bytes, chunk_bytes: int) -> list[object]:
    items: list[object] = []
    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)))
    with patch.object(sys, "stdin", stdin), patch.object(source, "CHUNK_BYTES", chunk_bytes):
        try:
            for item in read_log("-"):
                if isinstance(item, LoggedRequest):
                    assert item.endpoint in PATHS
                    assert item.arrival is None or math.isfinite(item.arrival)
                    assert parse_object(dump(item.body)) is not None
                assert item.line >= 1
                items.append(repr(item))
        except ConfigError as error:
            items.append(str(error))
    return items
