"""The table of log formats, and the choice of a format for each record."""

import shlex
from collections.abc import Iterator
from typing import Any, Protocol

from driftgate.core.config import printable
from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs import (
    bare,
    batch,
    capture,
    field,
    goreplay,
    har,
    langfuse,
    litellm,
    otlp,
    sglang,
    sharegpt,
    spans,
    unsupported,
    vllm,
)
from driftgate.offline.logs.body import NOT_GENERATION, UNRECOGNISED, is_for_another_route
from driftgate.offline.logs.framing import Text, Value
from driftgate.offline.logs.parsing import decode, parse
from driftgate.offline.logs.record import FileError, LoggedRequest, RecordError, Unusable

_MAX_FIELDS_NAMED = 8


class Format(Protocol):
    """A module or object that recognises one layout of JSON record, and finds the requests in it.

    `read` raises a `RecordError` to give up the rest of the record. It yields one if only a single request
    in the record is unusable.
    """

    def matches(self, record: Json) -> bool: ...
    def read(self, record: Json) -> Iterator[LoggedRequest | RecordError]: ...


class Formats:
    """Finds the requests in the records of one log, taken in order."""

    def __init__(self, body_field: str | None) -> None:
        self._body_field = body_field
        self._sglang, self.vllm = sglang.Reader(), vllm.Reader()
        self._recognised = False  # whether any record so far was in a known format
        self._found_field: str | None = None  # where the bodies are, if --body-field does not say
        # The first match wins. `bare` comes after the other formats whose records have `messages`.
        self._table: list[Format] = [
            capture,
            batch,
            litellm,
            sharegpt,
            self._sglang,
            har,
            langfuse,
            bare,
            otlp.Reader(),
            spans,
        ]

    @property
    def server_log(self) -> bool:
        """Whether this is a server's own output, in which most lines are not about requests."""
        return self.vllm.seen or self._sglang.seen

    def read(
        self, record: Value | Text | goreplay.Payload | Unusable
    ) -> Iterator[LoggedRequest | Unusable | None]:
        """The requests in one record. None stands for a line of text that is not about a request."""
        try:
            if isinstance(record, Unusable):
                yield record
            elif isinstance(record, goreplay.Payload):
                yield goreplay.read(record)
            elif isinstance(record := self._unwrap(record), Value):
                for item in self._read_value(record.value):
                    yield item.at(record.line) if isinstance(item, RecordError) else item
            elif vllm.matches(record.data):
                self._recognised = True
                yield from self.vllm.read(record.line, record.data)
            else:
                self.vllm.read_startup_line(record.data)
                if not self._recognised:
                    unsupported.check_text(record.data)
                yield None
        except RecordError as error:
            yield error.at(record.line)

    def _unwrap(self, record: Value | Text) -> Value | Text:
        """SGLang puts JSON inside lines of text, and vLLM can put lines of text inside JSON."""
        if isinstance(record, Text):
            data = sglang.json_in_line(record.data)
            return record if data is None else Value(record.line, parse(decode(data)))
        data = vllm.line_in_json(record.value) if isinstance(record.value, dict) else None
        return record if data is None or self._body_field else Text(record.line, data)

    def _read_value(self, record: Any) -> Iterator[LoggedRequest | RecordError]:
        if bare.is_pair(record):
            self._recognised = True
            return bare.read(record)
        if not isinstance(record, dict):
            raise RecordError(*UNRECOGNISED)
        if self._body_field is not None:
            return self._read_field(record, self._body_field)
        for layout in self._table:
            if layout.matches(record):
                self._recognised = True
                return layout.read(record)
        if not self._recognised:
            unsupported.check_record(record)
        if (self._found_field or not self._recognised) and (name := self._find_field(record)):
            return field.read(record, name)
        # A replay ignores NOT_GENERATION records in its coverage, so use that reason only when it is certain.
        other = self.server_log or is_for_another_route(record) or is_for_another_route(record.get("request"))
        raise RecordError(*(NOT_GENERATION if other or field.is_other_call(record) else UNRECOGNISED))

    def _find_field(self, record: Json) -> str | None:
        """Guess --body-field: the only field that has held a request so far, or one named like a body."""
        fitting = field.holding_requests(record)
        if self._found_field and self._found_field not in fitting:
            fitting.insert(0, self._found_field)
        if len(fitting) > 1:
            raise FileError(f"several fields hold requests. Choose one: {_flags_for(fitting)}")
        if fitting:
            self._found_field, self._recognised = fitting[0], True
        return self._found_field or field.named_as_body(record)

    def _read_field(self, record: Json, name: str) -> Iterator[LoggedRequest]:
        self._recognised = self._recognised or field.exists(record, name)
        if not self._recognised:
            if any(layout.matches(record) for layout in self._table):
                raise FileError(f"has no field {printable(name)}, and needs none. Leave out --body-field.")
            if fitting := field.holding_requests(record):
                raise FileError(f"has no field {printable(name)}. Try {_flags_for(fitting)}")
        return field.read(record, name)


def _flags_for(names: list[str]) -> str:
    flags = [f"--body-field {printable(shlex.quote(name))}" for name in names[:_MAX_FIELDS_NAMED]]
    return " or ".join(flags) + (f", or one of {len(names) - len(flags)} more" if names[len(flags) :] else "")
