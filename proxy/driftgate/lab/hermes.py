"""Tool calls in Hermes's markup: writing one, the pattern that forces one, and the parser."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from driftgate.lab.config import Faults
from driftgate.lab.grammar import Either, Pattern
from driftgate.lab.whole_calls import read_call

OPEN, CLOSE = "<tool_call>", "</tool_call>"
HEADER = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"arguments"\s*:\s*(?=\{)')


def write_call(name: str, arguments: str) -> str:
    return f"{_opening(name)}{arguments}}}{CLOSE}"


def call_pattern(arguments: Mapping[str, Pattern]) -> Pattern:
    """One call to any of the named functions."""
    calls = tuple((_opening(name).encode(), pattern) for name, pattern in arguments.items())
    return (Either(calls), f"}}{CLOSE}".encode())


def _opening(name: str) -> str:
    return f'{OPEN}{{"name":{msgspec.json.encode(name).decode()},"arguments":'


class CallParser:
    """Splits one choice's text, as it arrives, into content and calls.

    A call that is cut short keeps the arguments that it has so far, or vanishes if they had not begun.
    """

    def __init__(self, forced: bool, streamed: bool, faults: Faults, schemas: Mapping[str, Any]) -> None:
        self.calls = 0
        self._schemas, self._faults = schemas, faults
        self._rewrites = (
            faults.rename_calls or faults.alter_numbers or faults.guess_types or faults.strip_arguments
        )
        self._forced = forced
        self._blind = faults.leak_markup
        self._loses_tail = faults.drop_arguments and streamed
        self._held = ""
        self._read = self._content
        self._delta: dict[str, Any] = {}
        self._depth = 0
        self._quoted = self._escaped = False

    def push(self, text: str, finished: bool) -> dict[str, Any]:
        """Parse more of the text, and return the chat delta to send for it, which may be empty."""
        self._held += text
        self._delta = {}
        while self._held and self._read():
            pass
        if finished and self._read == self._content and not self._forced:
            self._release(len(self._held))
        return self._delta

    # `_read` is the parser's state: `_content`, `_header`, `_arguments` or `_trailer`. Each consumes what
    # it can of `_held`, and returns whether it has moved to another state.

    def _content(self) -> bool:
        if self._blind:
            self._release(len(self._held))
        elif OPEN in self._held:
            self._release(self._held.index(OPEN))
            self._held, self._read = self._held.removeprefix(OPEN), self._header
            return True
        else:
            partial = max(size for size in range(len(OPEN)) if self._held.endswith(OPEN[:size]))
            self._release(len(self._held) - partial)
        return False

    def _header(self) -> bool:
        header = HEADER.match(self._held)
        lost = self._faults.lose_calls and self.calls
        if not header or header[1] not in self._schemas or self._rewrites or lost:
            return self._whole(lost=bool(lost))
        self._begin({"name": header[1]})
        self._held, self._read = self._held[header.end() :], self._arguments
        return True

    def _whole(self, lost: bool) -> bool:
        """Parse a call that cannot be streamed, once its closing tag has come. A `lost` call is dropped."""
        body, closed, rest = self._held.partition(CLOSE)
        if not closed:
            return False
        if (call := read_call(body, self._schemas, self._faults)) and not lost:
            self._begin({"name": call[0], "arguments": call[1]})
        elif not (call or self._faults.swallow_bad_calls):
            self._held = OPEN + body + CLOSE
            self._release(len(self._held))
        self._held, self._read = rest, self._content
        return True

    def _begin(self, function: dict[str, str]) -> None:
        call = {"id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function", "index": self.calls}
        self._delta.setdefault("tool_calls", []).append(call | {"function": function})
        self.calls += 1

    def _arguments(self) -> bool:
        end = self._closing_brace()
        if end is None or not self._loses_tail:
            calls = self._delta.setdefault("tool_calls", [{"index": self.calls - 1, "function": {}}])
            calls[-1]["function"]["arguments"] = self._held[:end]
        if end is None:
            self._held = ""
            return False
        self._held, self._read = self._held[end:], self._trailer
        return True

    def _trailer(self) -> bool:
        if CLOSE not in self._held:
            return False
        self._held, self._read = self._held.partition(CLOSE)[2], self._content
        return True

    def _closing_brace(self) -> int | None:
        """Follow the held text through the JSON, and return where the arguments end, if they do."""
        for end, character in enumerate(self._held, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return end
        return None

    def _release(self, count: int) -> None:
        if count:
            self._delta["content"] = self._delta.get("content", "") + self._held[:count]
            self._held = self._held[count:]
