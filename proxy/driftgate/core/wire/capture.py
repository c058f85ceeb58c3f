"""Writing one line of `driftgate serve --capture`. The log readers read it back."""

from driftgate.core.wire.credentials import without_credentials
from driftgate.core.wire.jsontext import dump, parse_object
from driftgate.core.wire.resending import without_routing

VERSION = 1


def capture_line(arrival: float, endpoint: str, body: bytes) -> bytes:
    """One line of a capture. It has no HTTP headers, and no body field that could hold a credential."""
    fields = parse_object(without_credentials(body).encode())
    if fields is None:
        raise ValueError("the request is not a JSON object")
    line = {"driftgate_capture": VERSION, "time": round(arrival, 6), "endpoint": endpoint}
    return dump(line | {"body": without_routing(fields)})
