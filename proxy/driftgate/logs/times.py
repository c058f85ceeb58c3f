"""Arrival times, as loggers write them."""

import math
from contextlib import suppress
from datetime import UTC, datetime

from driftgate.wire.jsontext import Json

_USUAL_FIELDS = (
    "start_time",
    "request_created_at",
    "msec",
    "time",
    "timestamp",
    "@timestamp",
    "time_iso8601",
    "time_local",
)
# No log is from after the year 5000, so a larger number counts milli-, micro- or nanoseconds.
_LATEST_SECOND = 1e11


def epoch(value: object) -> float | None:
    """Seconds since the epoch, or None if `value` is not a time. A time with no zone is taken as UTC."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    with suppress(ValueError, OverflowError):
        seconds = float(value)
        if not 0 <= seconds < math.inf:
            return None
        while seconds > _LATEST_SECOND:
            seconds /= 1000
        return seconds
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(str(value).strip())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    with suppress(ValueError):
        return datetime.strptime(str(value), "%d/%b/%Y:%H:%M:%S %z").timestamp()
    return None


def arrival_in(record: Json) -> float | None:
    """The time in a record whose field names were the operator's choice."""
    times = (epoch(record.get(name)) for name in _USUAL_FIELDS)
    return next((time for time in times if time is not None), None)
