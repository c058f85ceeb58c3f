"""The input files of OpenAI's Batch API."""

from collections.abc import Iterator

from driftgate.logs.body import Request, endpoint_of, request
from driftgate.wire.jsontext import Json


def matches(record: Json) -> bool:
    return "custom_id" in record and "body" in record


def read(record: Json) -> Iterator[Request]:
    yield request(record["body"], endpoint=endpoint_of(record.get("method"), record.get("url")))
