"""Request bodies on their own, or paired with their responses."""

from collections.abc import Iterator
from typing import Any

from driftgate.logs.body import Request, is_body, request
from driftgate.logs.times import arrival_in


def is_pair(record: Any) -> bool:
    """Whether this is [request, response] or [request, errors], perhaps with metadata after them."""
    if not (isinstance(record, list) and len(record) in (2, 3) and isinstance(record[0], dict)):
        return False
    reply = record[1]
    if isinstance(reply, list):
        return not any(map(is_body, reply))
    if isinstance(reply, dict):
        return not is_body(reply) and not reply.keys().isdisjoint(("choices", "error", "object"))
    return False


def matches(record: Any) -> bool:
    return is_body(record) or is_pair(record) or (isinstance(record, dict) and is_body(record.get("request")))


def read(record: Any) -> Iterator[Request]:
    if isinstance(record, list):
        yield request(record[0])
    elif is_body(record.get("request")):
        yield request(record["request"], arrival_in(record))
    else:
        yield request(record)
