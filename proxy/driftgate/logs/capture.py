"""driftgate's own captures."""

from collections.abc import Iterator

from driftgate.logs.body import NOT_GENERATION, Request, request
from driftgate.logs.record import FileError, RecordError
from driftgate.logs.times import epoch
from driftgate.wire.jsontext import Json

VERSION = 1


def matches(record: Json) -> bool:
    return "driftgate_capture" in record


def read(record: Json) -> Iterator[Request]:
    version, endpoint = record["driftgate_capture"], record.get("endpoint")
    if isinstance(version, int | float) and version > VERSION:
        raise FileError(
            f"a capture of version {version!s:.20}, and this driftgate reads version {VERSION}. Upgrade it."
        )
    if version != VERSION:
        raise RecordError("malformed", "The capture's version is not one that driftgate has written.")
    if endpoint not in ("chat", "completions"):
        raise RecordError(*NOT_GENERATION)
    yield request(record.get("body"), epoch(record.get("time")), endpoint)
