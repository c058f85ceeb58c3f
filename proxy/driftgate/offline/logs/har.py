"""The entries of an HTTP Archive (HAR) file. Their headers, cookies and hosts are never read."""

from collections.abc import Iterator

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.body import endpoint_of, request
from driftgate.offline.logs.parsing import epoch
from driftgate.offline.logs.record import LoggedRequest


def matches(record: Json) -> bool:
    return "startedDateTime" in record and isinstance(record.get("request"), dict)


def read(record: Json) -> Iterator[LoggedRequest]:
    call = record["request"]
    posted = call.get("postData")
    text = posted.get("text") if isinstance(posted, dict) else None
    yield request(
        text, epoch(record["startedDateTime"]), endpoint_of(call.get("method"), call.get("url"), text)
    )
