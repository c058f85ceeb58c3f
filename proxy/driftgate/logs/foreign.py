"""Files that cannot be replayed, but can be named, and what to do about each."""

import re
from collections.abc import Callable

from driftgate.logs.record import FileError
from driftgate.wire.jsontext import Json

CONVERT = "Convert it to JSON Lines with one request body to a line."
_UNPACK = "Unpack it first, or pipe it to standard input. Only gzip is read directly."

_STARTS = {
    rb"\x80[\x02-\x05]|\([dl]p\d+\n|[\]}]q\x00": (
        "a Python pickle, which is never loaded because that can run code. "
        "Convert it to JSON Lines with the program that wrote it."
    ),
    rb"\xff\xfe|\xfe\xff|(?:[\t-~]\x00){2}|[\[{]\x00": "UTF-16 or UTF-32 text. Save it as UTF-8.",
    rb"PAR1": f"a Parquet file. {CONVERT}",
    rb"SQLite format 3": f"an SQLite database. {CONVERT}",
    rb"PK\x03\x04": f"a zip archive. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x04\x22\x4d\x18": f"zstd, xz, bzip2 or LZ4 data. {_UNPACK}",
    rb"\x1f\x8b": "gzip data inside gzip data. Unpack it once.",
    rb"(?s:.{257})ustar": "a tar archive. Unpack it, and give the log inside it.",
    rb"[123] [0-9a-f]{16,} \d+[ \d-]*\r?\n": f"a GoReplay recording, which is not supported. {CONVERT}",
    rb"\d+:\d+:[a-z_]+;": "a mitmproxy flow file. Save it as HAR: mitmdump -nr FILE --set hardump=FILE.har",
}

_RECORDS: dict[str, Callable[[Json], bool]] = {
    "OpenAI Batch output, which holds no requests. Give the batch's input file.": lambda record: (
        "custom_id" in record and "response" in record
    ),
    f"a Langfuse export, which does not keep the original requests. {CONVERT}": lambda record: (
        "input" in record and not record.keys().isdisjoint(("trace_id", "traceId"))
    ),
    f"OpenTelemetry data, which does not keep the original requests. {CONVERT}": lambda record: (
        not record.keys().isdisjoint(("resourceLogs", "resourceSpans"))
    ),
    "Docker's own log file. Give the output of `docker logs CONTAINER 2>&1`.": lambda record: (
        isinstance(record.get("log"), str) and record.get("stream") in ("stdout", "stderr")
    ),
}

_SGLANG_TEXT = re.compile(rb"""[^"']{0,256}?(?:Receive|Finish): obj=""")


def check_bytes(start: bytes) -> None:
    for pattern, problem in _STARTS.items():
        if re.match(pattern, start):
            raise FileError(problem)
    if not start.startswith((b"{", b"[")) and b"\x00" in start:
        raise FileError("a binary file, not a log. Is it the right file?")


def check_record(record: Json) -> None:
    for problem, matches in _RECORDS.items():
        if matches(record):
            raise FileError(problem)


def check_text(line: bytes) -> None:
    if _SGLANG_TEXT.match(line):
        raise FileError(
            "SGLang's text log. Run SGLang with --log-requests-format json --log-requests-level 3."
        )
