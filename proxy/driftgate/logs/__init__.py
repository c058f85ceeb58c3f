"""Reading the request logs that operators already have, as a stream.

`source` gives bytes, `framing` cuts them into records, and a reader from the table in `formats` finds the
requests in each record. Every request passes through `body`, whatever its format.
"""

from driftgate.logs.inputs import Entry, Inputs
from driftgate.logs.read import read_log
from driftgate.logs.record import Logged, Unusable

__all__ = ["Entry", "Inputs", "Logged", "Unusable", "read_log"]
