"""The results of reading a log: a request to replay, or the reason why a record cannot be replayed."""

from dataclasses import dataclass
from enum import StrEnum, auto

from driftgate.core.config import ConfigError
from driftgate.core.wire.jsontext import Json


class Problem(StrEnum):
    """Why a record cannot be replayed. Reports give the name in lower case, so a member is never renamed."""

    CUT_OFF = auto()  # the log ends, or a line does, in the middle of the record
    DAMAGED = auto()  # the gzip data cannot be unpacked
    MALFORMED = auto()
    NO_BODY = auto()
    NOT_GENERATION = auto()  # a valid record of something else, such as a request for embeddings
    NOT_JSON = auto()
    NOT_UTF8 = auto()
    REDACTED = auto()
    REMOTE_MEDIA = auto()
    TOO_DEEP = auto()
    TOO_LARGE = auto()
    TRUNCATED = auto()  # the record is complete, but the logger shortened the request in it
    UNSUPPORTED = auto()


@dataclass(frozen=True, slots=True)
class LoggedRequest:
    line: int  # where the request starts, from 1. A format's reader may leave it 0 for `read_log` to fill in.
    endpoint: str
    body: Json
    arrival: float | None  # seconds since the epoch
    progress: float | None = None  # share of the input read so far; None for a pipe
    batch_size: int = 1  # how many requests its record holds, in a format that writes them in batches


@dataclass(frozen=True, slots=True)
class Unusable:
    line: int
    reason: Problem
    detail: str  # never quotes the log, which may hold private text


@dataclass(eq=False)
class RecordError(Exception):
    """One record cannot be replayed. The rest of the log is not affected."""

    reason: Problem
    detail: str

    def at(self, line: int) -> Unusable:
        return Unusable(line, self.reason, self.detail)


class FileError(Exception):
    """The whole log cannot be used. `read_log` puts the file's name before the message."""


class NoRequestsError(ConfigError):
    """A log gave no request to replay. That ends a replay only if no other log gives one."""
