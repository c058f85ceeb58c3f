"""vLLM's request log (`--enable-log-requests`).

A request takes up to three lines: its JSON body, its templated prompt, and its sampling parameters. Older
releases write the last two as one line and no body. The body is used if there is one, and the token ids if
not. A client's X-Request-Id header renames a request after its body is logged, so the later lines are set
against the bodies by counting, not by id.
"""

import re
from collections.abc import Iterator
from itertools import accumulate

from driftgate.logs import vllm_fields as fields
from driftgate.logs.body import NOT_GENERATION, Request, request
from driftgate.logs.record import RecordError, Unusable
from driftgate.logs.values import CUT_OFF, decode, parse
from driftgate.wire.jsontext import Json

_MESSAGE = re.compile(
    rb"""(?P<prefix>[^"']{0,512}?)(?:"""
    rb"Received request (?P<received>.{1,256}?): (?=prompt: |params: )"
    rb"|Request (?P<details>.{1,256}?) details: (?=prompt: )"
    rb"|Request (?P<body>.{1,256}?) JSON body: )"
)
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_LENGTH_LIMIT = re.compile(rb"max_log_len(?:=|': )(\d{1,9})")
_LATER_PROMPT = re.compile(rb"(?:cmpl-.*-|(?:chatcmpl-|resp_).*_)[1-9]\d*")
_TIME = re.compile(rb"(0[1-9]|1[0-2])-(\d\d)[ T](\d\d):(\d\d):(\d\d(?:\.\d{1,9})?)")
_DAYS_BEFORE = list(accumulate((0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30)))
_TRUNCATED = ("truncated", "vLLM kept only the start of the request; remove --max-log-len.")
_MAX_WAITING = 64
_SHORT_PROMPT = 16


def matches(line: bytes) -> bool:
    return b"equest " in line and _MESSAGE.match(line) is not None


def in_json(record: Json) -> bytes | None:
    """The line that a record of vLLM's JSON logging stands for."""
    if not (isinstance(record.get("message"), str) and "levelname" in record):
        return None
    return f"{record.get('asctime')} {record['message']}\n".encode(errors="backslashreplace")


class Reader:
    def __init__(self) -> None:
        self._clock = _Clock()
        self._prompts: dict[bytes, tuple[int, bytes]] = {}  # lines that wait for their parameters
        self._bodies_ahead = 0  # bodies whose later lines are still to come
        self._logs_bodies = False
        self._may_mend = True
        self._length_limit: int | None = None
        self.seen = False

    def notice(self, data: bytes) -> None:
        """Learn `--max-log-len` from the arguments that the server prints as it starts."""
        if b"non-default args: " in data or b"args: Namespace(" in data:
            limit = _LENGTH_LIMIT.search(data)
            self._length_limit = int(limit[1]) if limit else None
            self._may_mend = limit is None

    def read(self, line: int, data: bytes) -> Iterator[Request | Unusable]:
        message = _MESSAGE.match(data)
        assert message
        self.seen = True
        text = _COLOUR.sub(b"", data[message.end() :]).rstrip()
        arrival = self._clock.read(message["prefix"])
        if name := message["body"]:
            self._bodies_ahead += 1
            self._logs_bodies = True
            body = self._body(decode(text), ended=data.endswith(b"\n"))
            if name == b"N/A":  # /tokenize, whose bodies look like requests to generate
                raise RecordError(*NOT_GENERATION)
            yield request(body, arrival)
        elif name := message["details"]:
            if name in self._prompts or len(self._prompts) >= _MAX_WAITING:
                yield self._give_up(name if name in self._prompts else next(iter(self._prompts)))
            self._prompts[name] = (line, text)
        else:
            name = message["received"]
            line, prompt = self._prompts.pop(name, (line, b""))
            if prompt and self._had_body(name):
                return
            try:
                given = (fields.split(decode(prompt)) if prompt else {}) | fields.split(decode(text))
                yield request(self._rebuilt(name, given), arrival)._replace(line=line)
            except RecordError as error:
                yield error.at(line)

    def finish(self) -> Iterator[Unusable]:
        for name in list(self._prompts):
            unusable = self._give_up(name)
            if not self._had_body(name):
                yield unusable

    def _give_up(self, name: bytes) -> Unusable:
        return Unusable(self._prompts.pop(name)[0], "cut_off", "The line with the parameters is missing.")

    def _had_body(self, name: bytes) -> bool:
        if self._logs_bodies and _LATER_PROMPT.fullmatch(name):
            return True
        had, self._bodies_ahead = self._bodies_ahead > 0, max(0, self._bodies_ahead - 1)
        return had

    def _body(self, text: str, *, ended: bool) -> object:
        """One revision drops every body's last brace. It is put back only while nothing else explains it."""
        may_mend, self._may_mend = self._may_mend, False
        try:
            return parse(text)
        except RecordError as error:
            if error.reason != "cut_off" or not ended:
                raise
        if not may_mend:
            raise RecordError(*_TRUNCATED)
        try:
            body = parse(text + "}")
        except RecordError:
            raise RecordError(*_TRUNCATED) from None
        self._may_mend = True
        return body

    def _rebuilt(self, name: bytes, given: dict[str, str]) -> Json:
        if "params" not in given and "sampling_params" not in given:
            raise RecordError(*CUT_OFF)
        params = fields.sampling(given.get("params") or given.get("sampling_params", ""))
        if "lora_request" not in given:
            raise RecordError(*CUT_OFF)
        if given.get("prompt_embeds shape", "None") != "None":
            raise RecordError("unsupported", "The prompt was given as embeddings, which the log leaves out.")
        text = fields.string(given.get("prompt", "None"))
        ids = fields.token_ids(given.get("prompt_token_ids", "None"))
        if not (prompt := ids or text):
            raise RecordError("no_body", "vLLM did not log the prompt; set VLLM_LOGGING_LEVEL=DEBUG.")
        # The limit cuts text and ids to one length, and whole prompts have fewer tokens than characters.
        if len(prompt) == self._length_limit or (ids and text and len(ids) == len(text) >= _SHORT_PROMPT):
            raise RecordError(*_TRUNCATED)
        model = fields.adapter(given["lora_request"])
        body: Json = {"model": model, "prompt": prompt} if model else {"prompt": prompt}
        if not ids and name.startswith(b"chat"):
            body["add_special_tokens"] = False  # the template has put them in
        return body | params


class _Clock:
    """vLLM's times have no year. They are counted from 1970, which keeps the gaps between them."""

    def __init__(self) -> None:
        self._date = (1, 1)
        self._days = 0

    def read(self, prefix: bytes) -> float | None:
        time = _TIME.search(prefix)
        if time is None:
            return None
        month, day, hour, minute = map(int, time.groups()[:4])
        if self._date[0] - month > 6:
            self._days += 365
        elif self._date == (2, 29) and month > 2:
            self._days += 1
        self._date = (month, day)
        days = self._days + _DAYS_BEFORE[month - 1] + day - 1
        return ((days * 24 + hour) * 60 + minute) * 60 + float(time[5])
