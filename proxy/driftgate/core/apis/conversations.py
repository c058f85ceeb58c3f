"""Tells which requests are steps of one conversation.

A step repeats every turn of an earlier request, and adds to them. Requests that only start alike, with the
same system prompt or examples, each end in a turn of their own, so neither continues the other.
"""

import re
import uuid
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from driftgate.core.wire.jsontext import Json, dump_quickly, walk

REMEMBERED = 50_000
"""How many conversations are tracked. The one that has been idle for longest is forgotten first."""

_PIECE = re.compile(r"\w+|\S")

_WORDS = ("content", "text", "arguments", "output")
"""Only these keys tell turns apart. Between steps, clients move cache markers and drop old reasoning."""


class Step(NamedTuple):
    conversation: str
    earlier: int
    """How many of the conversation's requests were seen before this one."""


class Conversations:
    def __init__(self) -> None:
        self._latest: OrderedDict[int, Step] = OrderedDict()
        """Each conversation's latest step, by the hash of all its turns."""

    def note(self, body: Json) -> Step:
        """Find a request's conversation, on any API. A first turn that is sent again starts a new one."""
        hashes = list(_hashes(body))
        known = next((each for each in reversed(hashes) if each in self._latest), None)
        before = self._latest.pop(known) if known is not None else None
        if before and (before.earlier or known != hashes[-1]):
            step = Step(before.conversation, before.earlier + 1)
        else:
            step = Step(uuid.uuid4().hex[:16], 0)
        if hashes:
            self._latest[hashes[-1]] = step
        if len(self._latest) > REMEMBERED:
            self._latest.popitem(last=False)
        return step


def _hashes(body: Json) -> Iterator[int]:
    """After each turn, a hash of the conversation so far. A completion's turns are its words or its ids."""
    turns, prompt = body.get("messages") or body.get("input"), body.get("prompt")
    parts: Iterable[object]
    if turns:
        parts = map(_words, turns if isinstance(turns, list) else [{"content": turns}])
    elif isinstance(prompt, str):
        parts = _PIECE.findall(prompt)
    else:
        parts = (each for each in prompt if type(each) is int) if isinstance(prompt, list) else ()
    chain = hash(_words({"content": body.get("system") or body.get("instructions")}))
    for part in parts:
        yield (chain := hash((chain, part)))


def _words(turn: Any) -> bytes:
    values = (each.get(key) for each in walk(turn) if isinstance(each, dict) for key in _WORDS)
    return dump_quickly([each for each in values if isinstance(each, str)])
