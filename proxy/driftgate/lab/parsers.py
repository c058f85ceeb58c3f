"""Splits a chat reply's text into reasoning, content and tool calls, as it arrives."""

from collections.abc import Sequence
from typing import Any

from driftgate.lab.chat import Tool
from driftgate.lab.config import Faults
from driftgate.lab.hermes import CallParser

THINK, END_THINK = "<think>", "</think>"


class MessageParser:
    def __init__(self, tools: Sequence[Tool], forced: bool, streamed: bool, faults: Faults) -> None:
        """With no `tools`, no call is looked for."""
        schemas = {tool.function.name: tool.function.parameters or {} for tool in tools if tool.function}
        self._calls = CallParser(forced, streamed, faults, schemas) if tools else None
        self._state = "answer" if faults.leak_reasoning else "start"
        self._held = ""

    @property
    def calls(self) -> int:
        return self._calls.calls if self._calls else 0

    def push(self, text: str, finished: bool) -> dict[str, Any]:
        """Parse more of the text, and return the chat delta to send for it, which may be empty."""
        thought, answer = self._split(text, finished)
        delta = self._calls.push(answer, finished) if self._calls else {"content": answer}
        return (
            {"reasoning": thought} | {name: each for name, each in delta.items() if each}
            if thought
            else delta
        )

    def _split(self, text: str, finished: bool) -> tuple[str, str]:
        text, self._held, thought = self._held + text, "", ""
        if self._state == "start" and THINK.startswith(text) and text != THINK and not finished:
            self._held = text
            return "", ""
        if self._state == "start":
            self._state, text = "thought" if text.startswith(THINK) else "answer", text.removeprefix(THINK)
        if self._state == "thought":
            thought, closed, text = text.partition(END_THINK)
            if closed:
                self._state = "answer"
            elif not finished:
                partial = max(size for size in range(len(END_THINK)) if thought.endswith(END_THINK[:size]))
                thought, self._held = thought[: len(thought) - partial], thought[len(thought) - partial :]
        return thought, text
