"""The earlier turns of Responses conversations, which a request may name by `previous_response_id`."""

from collections import OrderedDict
from typing import NamedTuple

from driftgate.core.wire.jsontext import Json, dump, parse_object

MAX_BYTES = 64 << 20
"""The most memory that the stored turns may take. The least recently used ones are forgotten first."""

PREVIOUS = "previous_response_id"
_ENTRY_BYTES = 256


class _Turn(NamedTuple):
    previous: str | None
    items: bytes
    """The request's input and the reply's output. Kept as JSON bytes, so that `len` gives the memory used."""


class History:
    def __init__(self) -> None:
        self._turns: OrderedDict[str, _Turn] = OrderedDict()
        self._bytes = 0

    def note(self, request: Json, response: Json) -> None:
        """Remember one exchange, unless the client asked for it not to be stored."""
        name, previous = response.get("id"), request.get(PREVIOUS)
        if request.get("store") is False or not isinstance(name, str) or name in self._turns:
            return
        items = dump({"items": [*_items(request), *response["output"]]})
        self._turns[name] = _Turn(str(previous) if previous else None, items)
        self._bytes += len(items) + len(name) + _ENTRY_BYTES
        while self._bytes > MAX_BYTES:
            name, forgotten = self._turns.popitem(last=False)
            self._bytes -= len(forgotten.items) + len(name) + _ENTRY_BYTES

    def spelled_out(self, request: Json) -> Json:
        """The request with its earlier turns in its input. It is unchanged if any of them is not known."""
        chain: dict[str, _Turn] = {}
        name = request.get(PREVIOUS)
        while name:
            if not isinstance(name, str) or name not in self._turns or name in chain:
                return request
            self._turns.move_to_end(name)
            chain[name] = self._turns[name]
            name = chain[name].previous
        if not chain:
            return request
        earlier = [
            item for turn in reversed(chain.values()) for item in (parse_object(turn.items) or {})["items"]
        ]
        return request | {"input": earlier + _items(request), PREVIOUS: None}


def _items(request: Json) -> list[Json]:
    given = request["input"]
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
