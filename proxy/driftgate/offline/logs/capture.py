"""The request logs that `driftgate serve --capture` writes."""

from collections.abc import Iterator

from driftgate.core.apis import PATHS
from driftgate.core.wire.capture import VERSION
from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.body import OTHER_GENERATION, request
from driftgate.offline.logs.parsing import epoch
from driftgate.offline.logs.record import FileError, LoggedRequest, Problem, RecordError


def matches(record: Json) -> bool:
    return "driftgate_capture" in record


def read(record: Json) -> Iterator[LoggedRequest]:
    version, endpoint = record["driftgate_capture"], record.get("endpoint")
    if isinstance(version, int | float) and version > VERSION:
        raise FileError(
            f"a capture of version {version!s:.20}, and this driftgate reads version {VERSION}. Upgrade it."
        )
    if version != VERSION:
        raise RecordError(Problem.MALFORMED, "The capture's version is not one that driftgate has written.")
    if endpoint not in tuple(PATHS):
        raise RecordError(*OTHER_GENERATION)
    yield request(record.get("body"), epoch(record.get("time")), endpoint)
