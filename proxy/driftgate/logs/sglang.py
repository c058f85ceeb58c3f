"""SGLang's JSON request log.

One request is logged up to three times: as it came to the OpenAI API, as it entered the engine, and as it
finished. The first of those that the log holds is used. The OpenAI event has no id, so it is tied to the
engine's event by a word of its prompt.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from driftgate.logs.body import NOT_GENERATION, Request, request
from driftgate.logs.record import RecordError
from driftgate.logs.times import epoch
from driftgate.logs.values import walk
from driftgate.wire.jsontext import Json

_PREFIXED = re.compile(rb'[^"{]{1,256}(?=\{"timestamp": ?"[^"]*", ?"event")')
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_MEDIA = ("image_data", "audio_data", "video_data", "input_embeds")
_KEPT_END = 1024  # what level 2 keeps of each end of a long string or list
_MAX_WAITING = 1024
_MAX_WAIT_SECONDS = 60  # after this, an OpenAI request is taken to have been refused before the engine


def matches(record: Json) -> bool:
    return isinstance(record.get("event"), str) and record["event"].startswith("request.") and "obj" in record


def after_prefix(line: bytes) -> bytes | None:
    prefix = _PREFIXED.match(line)
    return line[prefix.end() :].rstrip() if prefix else None


class Reader:
    def __init__(self) -> None:
        self._waiting: deque[tuple[str, float | None]] = deque(maxlen=_MAX_WAITING)
        self._logs_receipts = False
        self.seen = False

    def read(self, record: Json) -> Iterator[Request]:
        self.seen = True
        event, time = record["event"], epoch(record.get("timestamp"))
        logged = record["obj"] if isinstance(record["obj"], dict) else {}
        if event == "request.received.openai":
            self._waiting.append((_word(logged), time))
            yield request(_whole(logged), time)
        elif event == "request.received":
            self._logs_receipts = True
            self._forget_refused(time)
            if not self._came_through_openai(logged):
                yield from _native(logged, time)
        elif event == "request.finished" and not (self._logs_receipts or self._came_through_openai(logged)):
            yield from _native(logged, _started(record.get("out"), time))

    def _forget_refused(self, now: float | None) -> None:
        while now and self._waiting and now - (self._waiting[0][1] or now) > _MAX_WAIT_SECONDS:
            self._waiting.popleft()

    def _came_through_openai(self, logged: Json) -> bool:
        text = logged.get("text")
        readable = isinstance(text, str) and text and not _shortened(text)
        for index, (word, _) in enumerate(self._waiting):
            if not readable or word in str(text):
                del self._waiting[index]
                return True
        return False


def _word(body: Json) -> str:
    """A word that any chat template would leave in the prompt."""
    messages, text = body.get("messages"), body.get("prompt")
    if isinstance(messages, list):
        asked = [each for each in messages if isinstance(each, dict) and each.get("role") == "user"]
        text = asked[-1].get("content") if asked else None
    return max(re.findall(r"\w+", text[:256]), key=len, default="") if isinstance(text, str) else ""


def _native(logged: Json, arrival: float | None) -> Iterator[Request]:
    prompt, params = logged.get("input_ids") or logged.get("text"), logged.get("sampling_params")
    if any(each for name in _MEDIA for each in walk(logged.get(name)) if not isinstance(each, list)):
        raise RecordError("unsupported", "The prompt has media or embeddings, which its tokens leave out.")
    if not prompt:
        raise RecordError("no_body", "SGLang did not keep the prompt; use --log-requests-level 3.")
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
        yield request(_whole(body), arrival, "completions")


def _started(out: Any, finished: float | None) -> float | None:
    info = out.get("meta_info") if isinstance(out, dict) else None
    latency = epoch(info.get("e2e_latency")) if isinstance(info, dict) else None
    return None if finished is None or latency is None else finished - latency


def _whole(body: Json) -> Json:
    if any(map(_shortened, walk(body))):
        raise RecordError("truncated", "SGLang cut the middle of the request; use --log-requests-level 3.")
    return body


def _shortened(value: Any) -> bool:
    return (
        isinstance(value, str | list)
        and len(value) - 2 * _KEPT_END in (1, 3)
        and value[_KEPT_END:-_KEPT_END] in ("...", ["..."])
    )
