"""The input files of OpenAI's Batch API."""

from collections.abc import Iterator

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.body import endpoint_of, request
from driftgate.offline.logs.record import LoggedRequest


def matches(record: Json) -> bool:
    return "custom_id" in record and "body" in record


def read(record: Json) -> Iterator[LoggedRequest]:
    yield request(
        record["body"], endpoint=endpoint_of(record.get("method"), record.get("url"), record["body"])
    )
