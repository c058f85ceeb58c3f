"""What reading a log gives: a request to replay, or the reason why a record is not one."""

from dataclasses import dataclass

from driftgate.wire.jsontext import Json
from driftgate.wire.request import Api


@dataclass(frozen=True, slots=True)
class Logged:
    line: int  # where the record starts, from 1
    endpoint: Api
    body: Json
    arrival: float | None  # seconds since the epoch
    progress: float | None  # share of the input read so far; None for a pipe


@dataclass(frozen=True, slots=True)
class Unusable:
    line: int
    reason: str
    detail: str  # never quotes the log


class RecordError(Exception):
    """This record cannot be replayed. The rest of the log is not affected."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def at(self, line: int) -> Unusable:
        return Unusable(line, self.reason, self.detail)


class FileError(Exception):
    """The whole log is of no use. `read_log` adds the file's name."""
