"""The table of formats, and the choice of one for each record."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from driftgate.config import printable
from driftgate.logs import bare, batch, capture, field, foreign, har, litellm, sglang, sharegpt, vllm
from driftgate.logs.body import NOT_GENERATION, UNRECOGNISED, Request, is_for_another_route
from driftgate.logs.framing import Text, Value
from driftgate.logs.record import FileError, RecordError, Unusable
from driftgate.logs.values import decode, parse
from driftgate.wire.jsontext import Json

Format = tuple[Callable[[Json], bool], Callable[[Json], Iterator[Request]]]


class Formats:
    """Finds the requests in the records of one log, taken in order."""

    def __init__(self, body_field: str | None) -> None:
        self._body_field = body_field
        self._sglang, self._vllm = sglang.Reader(), vllm.Reader()
        self._recognised = False
        # The first match wins. Bare bodies are last, because other records also have `messages`.
        self._table: list[Format] = [
            (capture.matches, capture.read),
            (batch.matches, batch.read),
            (litellm.matches, litellm.read),
            (sharegpt.matches, sharegpt.read),
            (sglang.matches, self._sglang.read),
            (har.matches, har.read),
            (bare.matches, bare.read),
        ]

    @property
    def server_log(self) -> bool:
        """Whether this is a server's own output, in which most lines are not about requests."""
        return self._vllm.seen or self._sglang.seen

    def unwrap(self, record: Value | Text) -> Value | Text:
        """SGLang puts JSON inside lines of text, and vLLM can put lines of text inside JSON."""
        if isinstance(record, Text):
            data = sglang.after_prefix(record.data)
            return record if data is None else Value(record.line, parse(decode(data)))
        data = vllm.in_json(record.value) if isinstance(record.value, dict) else None
        return record if data is None or self._body_field else Text(record.line, data)

    def read_text(self, record: Text) -> Iterator[Request | Unusable] | None:
        """None if the line is not about a request."""
        if vllm.matches(record.data):
            self._recognised = True
            return self._vllm.read(record.line, record.data)
        self._vllm.notice(record.data)
        if not self._recognised:
            foreign.check_text(record.data)
        return None

    def read_value(self, record: Any) -> Iterator[Request]:
        if bare.is_pair(record):
            self._recognised = True
            return bare.read(record)
        if not isinstance(record, dict):
            raise RecordError(*UNRECOGNISED)
        if self._body_field is not None:
            return self._read_field(record, self._body_field)
        for matches, read in self._table:
            if matches(record):
                self._recognised = True
                return read(record)
        if not self._recognised:
            foreign.check_record(record)
            if found := field.find(record):
                raise FileError(f"the requests seem to be inside a field. Add {_option(found)}")
        # A record that is passed over as no request counts for nothing, so that must be certain.
        other = self.server_log or is_for_another_route(record) or is_for_another_route(record.get("request"))
        raise RecordError(*(NOT_GENERATION if other else UNRECOGNISED))

    def finish(self) -> Iterator[Unusable]:
        return self._vllm.finish()

    def _read_field(self, record: Json, name: str) -> Iterator[Request]:
        self._recognised = self._recognised or field.holds(record, name)
        if not self._recognised:
            if any(matches(record) for matches, _ in self._table):
                raise FileError(f"has no field {printable(name)}, and needs none. Leave out --body-field.")
            if (found := field.find(record)) not in (None, name):
                raise FileError(f"has no field {printable(name)}. Try {_option(str(found))}")
        return field.read(record, name)


def _option(name: str) -> str:
    return f"--body-field {printable(shlex.quote(name[:200]))}"
