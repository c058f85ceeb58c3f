"""Reads the request logs that operators already have, one request at a time, in bounded memory.

Start at `read.read_log`, which reads one file; `inputs.Inputs` joins several. `source` supplies the bytes,
`framing` splits them into records with a `cursor`, and `formats` picks the module that understands each
record (`batch`, `har`, `vllm` and so on). `body` then checks every request, whatever its format.
Tracers log a request in pieces, so their formats (`otlp`, `spans`, `langfuse`) go through `rebuild` first.
"""

from driftgate.offline.logs.inputs import Entry, Inputs
from driftgate.offline.logs.read import read_log
from driftgate.offline.logs.record import LoggedRequest, Problem, Unusable

__all__ = ["Entry", "Inputs", "LoggedRequest", "Problem", "Unusable", "read_log"]
