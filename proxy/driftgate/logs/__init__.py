"""Reading the request logs that operators already have, as a stream."""

from driftgate.logs.read import read_log
from driftgate.logs.record import Logged, Unusable

__all__ = ["Logged", "Unusable", "read_log"]
