"""The input files of OpenAI's Batch API."""

from collections.abc import Iterator

from driftgate.logs.body import endpoint_of, request
from driftgate.logs.record import LoggedRequest
from driftgate.wire.jsontext import Json


def matches(record: Json) -> bool:
    return "custom_id" in record and "body" in record


def read(record: Json) -> Iterator[LoggedRequest]:
    yield request(record["body"], endpoint=endpoint_of(record.get("method"), record.get("url")))
