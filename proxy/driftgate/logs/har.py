"""The entries of an HTTP Archive. Headers, cookies and hosts are never looked at."""

from collections.abc import Iterator

from driftgate.logs.body import Request, endpoint_of, request
from driftgate.logs.times import epoch
from driftgate.wire.jsontext import Json


def matches(record: Json) -> bool:
    return "startedDateTime" in record and isinstance(record.get("request"), dict)


def read(record: Json) -> Iterator[Request]:
    call = record["request"]
    endpoint = endpoint_of(call.get("method"), call.get("url"))
    posted = call.get("postData")
    text = posted.get("text") if isinstance(posted, dict) else None
    yield request(text, epoch(record["startedDateTime"]), endpoint)
