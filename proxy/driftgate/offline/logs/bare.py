"""Logs of bare request bodies, each on its own or paired with its response."""

from collections.abc import Iterator
from typing import Any

from driftgate.offline.logs.body import is_body, request
from driftgate.offline.logs.parsing import arrival_in
from driftgate.offline.logs.record import LoggedRequest


def is_pair(record: Any) -> bool:
    """Whether the record is [request, response] or [request, errors], perhaps followed by metadata."""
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


def read(record: Any) -> Iterator[LoggedRequest]:
    if isinstance(record, list):
        yield request(record[0])
    elif is_body(record.get("request")):
        yield request(record["request"], arrival_in(record))
    else:
        yield request(record)
