"""SGLang's JSON request log.

One request is logged up to three times: when it reaches the OpenAI API, when it enters the engine, and when
it finishes. Only the first of these events in the log is used. The OpenAI event has no id, so it is matched
to the engine's event by a word of its prompt.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from driftgate.core.wire.jsontext import Json, walk
from driftgate.offline.logs.body import NOT_GENERATION, request
from driftgate.offline.logs.parsing import epoch
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_PREFIXED = re.compile(rb'[^"{]{1,256}(?=\{"timestamp": ?"[^"]*", ?"event")')
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_MEDIA = ("image_data", "audio_data", "video_data", "input_embeds")
_KEPT_END = 1024  # --log-requests-level 2 keeps this much of each end of a long string or list
_MAX_UNMATCHED = 1024
_MAX_WAIT_SECONDS = 60  # an OpenAI request with no engine event by then is assumed to have been refused


def json_in_line(line: bytes) -> bytes | None:
    prefix = _PREFIXED.match(line)
    return line[prefix.end() :].rstrip() if prefix else None


class Reader:
    def __init__(self) -> None:
        self._unmatched: deque[tuple[str, float | None]] = deque(maxlen=_MAX_UNMATCHED)
        self._logs_arrivals = False
        self.seen = False

    def matches(self, record: Json) -> bool:
        return str(record.get("event")).startswith("request.") and "obj" in record

    def read(self, record: Json) -> Iterator[LoggedRequest]:
        self.seen = True
        event, time = record["event"], epoch(record.get("timestamp"))
        logged = record["obj"] if isinstance(record["obj"], dict) else {}
        if event == "request.received.openai":
            self._unmatched.append((_prompt_word(logged), time))
            yield request(_require_uncut(logged), time)
        elif event == "request.received":
            self._logs_arrivals = True
            self._forget_refused(time)
            if not self._came_through_openai(logged):
                yield from _engine_requests(logged, time)
        elif event == "request.finished" and not (self._logs_arrivals or self._came_through_openai(logged)):
            yield from _engine_requests(logged, _start_time(record.get("out"), time))

    def _forget_refused(self, now: float | None) -> None:
        while now and self._unmatched and now - (self._unmatched[0][1] or now) > _MAX_WAIT_SECONDS:
            self._unmatched.popleft()

    def _came_through_openai(self, logged: Json) -> bool:
        text = logged.get("text")
        readable = isinstance(text, str) and text and not _is_shortened(text)
        for index, (word, _) in enumerate(self._unmatched):
            if not readable or word in str(text):
                del self._unmatched[index]
                return True
        return False


def _prompt_word(body: Json) -> str:
    """The longest word near the start of the last user turn. Any chat template keeps it in the prompt."""
    messages, text = body.get("messages"), body.get("prompt")
    if isinstance(messages, list):
        turns = [each for each in messages if isinstance(each, dict) and each.get("role") == "user"]
        text = turns[-1].get("content") if turns else None
    return max(re.findall(r"\w+", text[:256]), key=len, default="") if isinstance(text, str) else ""


def _engine_requests(logged: Json, arrival: float | None) -> Iterator[LoggedRequest]:
    prompt, params = logged.get("input_ids") or logged.get("text"), logged.get("sampling_params")
    if any(each for name in _MEDIA for each in walk(logged.get(name)) if not isinstance(each, list)):
        raise RecordError(
            Problem.UNSUPPORTED, "The prompt has media or embeddings, which its tokens leave out."
        )
    if not prompt:
        raise RecordError(Problem.NO_BODY, "SGLang did not keep the prompt; use --log-requests-level 3.")
    batch = [(prompt, params)]
    if isinstance(params, list) and isinstance(prompt, list) and len(params) == len(prompt):
        batch = list(zip(prompt, params, strict=True))
    for each, sampling in batch:
        if not isinstance(sampling, dict) or sampling.get("max_new_tokens") == 0:
            raise RecordError(*NOT_GENERATION)
        body: Json = {"prompt": each}
        body |= {_RENAMED.get(k, str(k)): v for k, v in sampling.items() if v is not None}
        if "stream" in logged:
            body["stream"] = logged["stream"]
        yield request(_require_uncut(body), arrival, "completions")


def _start_time(out: Any, finished: float | None) -> float | None:
    info = out.get("meta_info") if isinstance(out, dict) else None
    latency = epoch(info.get("e2e_latency")) if isinstance(info, dict) else None
    return None if finished is None or latency is None else finished - latency


def _require_uncut(body: Json) -> Json:
    if any(map(_is_shortened, walk(body))):
        raise RecordError(
            Problem.TRUNCATED, "SGLang cut the middle of the request; use --log-requests-level 3."
        )
    return body


def _is_shortened(value: Any) -> bool:
    return (
        isinstance(value, str | list)
        and len(value) - 2 * _KEPT_END in (1, 3)
        and value[_KEPT_END:-_KEPT_END] in ("...", ["..."])
    )
