"""What reading a log gives: a request to replay, or the reason why a record is not one."""

from dataclasses import dataclass

from driftgate.wire.jsontext import Json
from driftgate.wire.request import Endpoint


@dataclass(frozen=True, slots=True)
class Logged:
    line: int  # where the record starts, from 1
    endpoint: Endpoint
    body: Json
    arrival: float | None  # seconds since the epoch
    progress: float | None  # share of the input read so far; None for a pipe


@dataclass(frozen=True, slots=True)
class Unusable:
    line: int
    reason: str
    detail: str  # never quotes the log
