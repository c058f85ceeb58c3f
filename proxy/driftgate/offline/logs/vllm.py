"""vLLM's request log (`--enable-log-requests`).

A request takes up to three lines: its JSON body, its templated prompt, and its sampling parameters. Older
releases write the last two as one line, and no body. The body is used if there is one. Otherwise the request
is rebuilt from the other lines. A client's X-Request-Id header changes a request's id after its body is
logged, so the later lines are matched to the bodies by counting them, not by id.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs import vllm_fields as fields
from driftgate.offline.logs.body import NOT_GENERATION, request
from driftgate.offline.logs.parsing import CUT_OFF, decode, parse
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError, Unusable

_MESSAGE = re.compile(
    rb"""(?P<prefix>[^"']{0,512}?)(?:"""
    rb"Received request (?P<received>.{1,256}?): (?=prompt: |params: )"
    rb"|Request (?P<details>.{1,256}?) details: (?=prompt: )"
    rb"|Request (?P<body>.{1,256}?) JSON body: )"
)
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_LENGTH_LIMIT = re.compile(rb"max_log_len(?:=|': )(\d{1,9})")
_LATER_PROMPT_OF_REQUEST = re.compile(rb"(?:cmpl-.*-|(?:chatcmpl-|resp_).*_)[1-9]\d*")
_TIME = re.compile(rb"(0[1-9]|1[0-2])-(\d\d)[ T](\d\d):(\d\d):(\d\d(?:\.\d{1,9})?)")
_DAYS_BEFORE = list(accumulate((0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30)))
_TRUNCATED = (Problem.TRUNCATED, "vLLM kept only the start of the request; remove --max-log-len.")
_MAX_WAITING = 64
_SHORT_PROMPT = 16


def matches(line: bytes) -> bool:
    return b"equest " in line and _MESSAGE.match(line) is not None


def line_in_json(record: Json) -> bytes | None:
    """Turn a record of vLLM's JSON logging back into the text line that it would otherwise have written."""
    if not (isinstance(record.get("message"), str) and "levelname" in record):
        return None
    return f"{record.get('asctime')} {record['message']}\n".encode(errors="backslashreplace")


class Reader:
    def __init__(self) -> None:
        self._clock = _Clock()
        self._prompts: dict[bytes, tuple[int, bytes]] = {}  # prompt lines that await their parameters line
        self._unmatched_bodies = 0  # bodies whose prompt and parameters lines have not come yet
        self._logs_bodies = False
        self._may_add_brace = True
        self._length_limit: int | None = None
        self.seen = False

    def read_startup_line(self, data: bytes) -> None:
        """Learn `--max-log-len` from the arguments that the server prints as it starts."""
        if b"non-default args: " in data or b"args: Namespace(" in data:
            limit = _LENGTH_LIMIT.search(data)
            self._length_limit = int(limit[1]) if limit else None
            self._may_add_brace = limit is None

    def read(self, line: int, data: bytes) -> Iterator[LoggedRequest | Unusable]:
        message = _MESSAGE.match(data)
        assert message
        self.seen = True
        text = _COLOUR.sub(b"", data[message.end() :]).rstrip()
        arrival = self._clock.read(message["prefix"])
        if name := message["body"]:
            self._unmatched_bodies += 1
            self._logs_bodies = True
            body = self._parse_body(decode(text), ended=data.endswith(b"\n"))
            if name == b"N/A":  # a call to /tokenize, whose body looks like a generation request
                raise RecordError(*NOT_GENERATION)
            yield request(body, arrival)
        elif name := message["details"]:
            if name in self._prompts or len(self._prompts) >= _MAX_WAITING:
                yield self._drop_prompt(name if name in self._prompts else next(iter(self._prompts)))
            self._prompts[name] = (line, text)
        else:
            name = message["received"]
            line, prompt = self._prompts.pop(name, (line, b""))
            if prompt and self._claim_logged_body(name):
                return
            try:
                given = (fields.split(decode(prompt)) if prompt else {}) | fields.split(decode(text))
                yield replace(request(self._rebuild_body(name, given), arrival), line=line)
            except RecordError as error:
                yield error.at(line)

    def finish(self) -> Iterator[Unusable]:
        for name in list(self._prompts):
            unusable = self._drop_prompt(name)
            if not self._claim_logged_body(name):
                yield unusable

    def _drop_prompt(self, name: bytes) -> Unusable:
        return Unusable(
            self._prompts.pop(name)[0], Problem.CUT_OFF, "The line with the parameters is missing."
        )

    def _claim_logged_body(self, name: bytes) -> bool:
        """Whether this request was already read from its body line. If so, count that body as matched."""
        if self._logs_bodies and _LATER_PROMPT_OF_REQUEST.fullmatch(name):
            return True
        found, self._unmatched_bodies = self._unmatched_bodies > 0, max(0, self._unmatched_bodies - 1)
        return found

    def _parse_body(self, text: str, *, ended: bool) -> object:
        """Parse a logged body. One vLLM version omits every body's last brace, which is added back.

        It is not added once the log has shown --max-log-len, a whole body, or a body that lacks more than
        the brace, since later bodies may then be truncated.
        """
        try:
            body, self._may_add_brace = parse(text), False
            return body
        except RecordError as error:
            if error.reason != Problem.CUT_OFF or not ended:
                raise
        if self._may_add_brace:
            with suppress(RecordError):
                return parse(text + "}")
        self._may_add_brace = False
        raise RecordError(*_TRUNCATED)

    def _rebuild_body(self, name: bytes, given: dict[str, str]) -> Json:
        if not given.keys() & {"params", "sampling_params"}:
            raise RecordError(*CUT_OFF)
        params = fields.sampling(given.get("params") or given.get("sampling_params", ""))
        if "lora_request" not in given:
            raise RecordError(*CUT_OFF)
        if given.get("prompt_embeds shape", "None") != "None":
            raise RecordError(
                Problem.UNSUPPORTED, "The prompt was given as embeddings, which the log leaves out."
            )
        text = fields.string(given.get("prompt", "None"))
        ids = fields.token_ids(given.get("prompt_token_ids", "None"))
        if not (prompt := ids or text):
            raise RecordError(Problem.NO_BODY, "vLLM did not log the prompt; set VLLM_LOGGING_LEVEL=DEBUG.")
        # --max-log-len cuts text and ids to the same length. An uncut prompt has fewer ids than characters.
        if len(prompt) == self._length_limit or (ids and text and len(ids) == len(text) >= _SHORT_PROMPT):
            raise RecordError(*_TRUNCATED)
        model = fields.adapter(given["lora_request"])
        body: Json = {"model": model, "prompt": prompt} if model else {"prompt": prompt}
        if not ids and name.startswith(b"chat"):
            body["add_special_tokens"] = False  # the chat template has already added them
        return body | params


class _Clock:
    """vLLM's timestamps have no year. Starting them in 1970 keeps the gaps between requests right."""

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
