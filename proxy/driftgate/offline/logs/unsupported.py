"""Recognising the kinds of file that cannot be replayed, so that the error can say what to do instead."""

import re

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.record import FileError, NoRequestsError

_CONVERT = "Convert it to JSON Lines with one request body per line."
_UNPACK = "Unpack it first, or pipe it to standard input. Only gzip is read directly."

_BY_FIRST_BYTES = {
    rb"\x80[\x02-\x05]|\([dl]p\d+\n|[\]}]q\x00": (
        "a Python pickle, which is never loaded because that can run code. "
        "Convert it to JSON Lines with the program that wrote it."
    ),
    rb"\xff\xfe|\xfe\xff|(?:[\t-~]\x00){2}|[\[{]\x00": "UTF-16 or UTF-32 text. Save it as UTF-8.",
    rb"PAR1": f"a Parquet file. {_CONVERT}",
    rb"SQLite format 3": f"an SQLite database. {_CONVERT}",
    rb"PK\x03\x04": f"a zip archive. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x04\x22\x4d\x18": f"zstd, xz, bzip2 or LZ4 data. {_UNPACK}",
    rb"\x1f\x8b": "gzip data inside gzip data. Unpack it once.",
    rb"(?s:.{257})ustar": "a tar archive. Unpack it, and give the log inside it.",
    rb'"?id"?[,;](?:"?\w+"?[,;])*?"?trace(?:_id|Id)\b': "Langfuse's CSV. Export it as JSON or JSONL.",
    rb"\d+:\d+:[a-z_]+;": "a mitmproxy flow file. Save it as HAR: mitmdump -nr FILE --set hardump=FILE.har",
}

_SGLANG_TEXT = re.compile(rb"""[^"']{0,256}?(?:Receive|Finish): obj=""")


def check_bytes(start: bytes) -> None:
    for pattern, problem in _BY_FIRST_BYTES.items():
        if re.match(pattern, start):
            raise FileError(problem)
    if not start.startswith((b"{", b"[")) and b"\x00" in start:
        raise FileError("a binary file, not a log. Is it the right file?")


def check_record(record: Json) -> None:
    if "custom_id" in record and "response" in record:
        raise NoRequestsError("OpenAI Batch output, which holds no requests. Give the batch's input file.")
    if isinstance(record.get("log"), str) and record.get("stream") in ("stdout", "stderr"):
        raise FileError("Docker's own log file. Give the output of `docker logs CONTAINER 2>&1`.")


def check_text(line: bytes) -> None:
    if _SGLANG_TEXT.match(line):
        raise FileError(
            "SGLang's text log. Run SGLang with --log-requests-format json --log-requests-level 3."
        )
