"""Edits one sampled request and collects its reply, until the auditor takes over. Nothing here waits."""

import asyncio
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Protocol

from driftgate.audit.collecting.http_facts import HEADERS_THAT_MAY_BE_REFUSED, HttpFacts
from driftgate.audit.outcome import HoldRule, close_record
from driftgate.core.apis import APIS, PATHS
from driftgate.core.apis.fields import FIELDS
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks import health
from driftgate.core.evidence import (
    EvidenceLevel,
    Neutral,
    Reason,
    Record,
    Traits,
    Unauditable,
    fingerprint,
)
from driftgate.core.policy import Policy
from driftgate.core.wire.encoding import MAX_REQUEST_BYTES
from driftgate.core.wire.jsontext import LARGE_BYTES, Json, dump_quickly, parse_for_editing, parse_object
from driftgate.core.wire.reply import Refusal, error_status, failure
from driftgate.core.wire.sse import DONE, Event, EventSplitter, LineSplitter
from driftgate.engines import Dialect, Observation

PART_OVERHEAD_BYTES = 64
"""What Python spends on keeping one more `bytes` in a list."""

_OVERHEAD_BYTES = 1024
_PAYLOADS_AT_ONCE = 256
_LAST_EVENTS = {name for api in APIS.values() for name in api.last_events}
_ERROR_WITHIN_BYTES = 64
"""An error event has its "error" key within this many bytes of its start."""
PROGRESS = re.compile(
    rb'"(?:content|text|response|delta|reasoning|reasoning_content|thinking|arguments|partial_json|data)"'
    rb': ?"[^"]'
    rb'|"token_ids": ?\[\d|"logprob"'
)
"""Text or a token in an event. Pings and empty deltas have neither, and do not end a stall."""
_USUAL_FIELDS = frozenset({"model", "messages", "prompt", "input", "max_tokens", "max_output_tokens"})
_NOT_JSON = Reason.CLIENT_ERROR, "the request is not a JSON object"
_THROTTLED = Reason.THROTTLED, "the sample needs more than --reference-tokens-per-second allows"
_RANDOM = random.SystemRandom()


@dataclass(slots=True)
class MemoryBudget:
    """Memory for sampled requests and replies, from their first byte to the end of their audit."""

    size: int
    max_reply: int
    used: int = 0
    admitted_share: float = 1
    """Below 1 while the reference's throttle cannot keep up with the sample."""

    @property
    def admits(self) -> bool:
        """Whether to begin another sample. Room is reserved, so that long replies under way can finish."""
        return self.size - self.used >= min(self.max_reply, self.size / 2)


class Destination(Protocol):
    """The auditor as a collector sees it: in another process when serving, in this one when replaying."""

    def evidence_level(self, traits: Traits) -> EvidenceLevel:
        """How much evidence to ask of the candidate for a request like this."""

    def why_no_engine(self) -> str | None: ...

    def hand_over_payloads(self, collector: "Collector") -> None:
        """May take the payloads of a long reply early, so that they need not all be moved at its end."""

    def submit(self, collector: "Collector") -> None:
        """Queue the complete reply for its audit."""

    def end(self, collector: "Collector") -> None:
        """Store and count a record that got its outcome without being queued."""


class Collector:
    """No method raises: whatever goes wrong ends the audit, and leaves the client's request alone."""

    def __init__(
        self,
        api: str | None,
        record: Record,
        dialect: Dialect | None,
        policy: Policy,
        budget: MemoryBudget,
        destination: Destination,
    ) -> None:
        """`api` is None for a route that generates, but that driftgate cannot read."""
        self.api = api
        self.http = HttpFacts(PATHS[api] if api else "")
        self.record = record
        self.dialect = dialect
        self.policy = policy
        self.request = b""
        self.payloads: list[bytes] = []
        self.collecting = True
        self.hold_rule: HoldRule | None = None
        """Set while block mode holds the reply, so that the record can say whether the client got it."""
        self.ended = asyncio.Event()
        """Set once the record has its outcome."""
        self.recorded = asyncio.Event()
        """Set once the verdict includes the record."""
        self._budget = budget
        self._destination = destination
        self.observation: Observation | None = None
        """How the request was edited, if it was."""
        self.header_fields: Json = {}
        """Request options that the client sent as headers, as the equivalent body fields."""
        self.on_payload: Callable[[bytes], None] | None = None
        self._bytes = 0
        self._heard = time.monotonic()

    def splitter(self) -> EventSplitter:
        """A new splitter for the stream that answers this request."""
        return LineSplitter() if self.api and APIS[self.api].streams_lines else EventSplitter()

    def observe(self, body: bytes, headers: Mapping[str, str]) -> bytes | None:
        """The request with the audit's fields added, or None if it is to be sent as it came.

        The sample goes on collecting even if its reply cannot be judged, since the candidate may yet fail it.
        """
        if not self.collecting:
            return None
        self.http.headers = {name: headers[name] for name in HEADERS_THAT_MAY_BE_REFUSED if name in headers}
        self.record.evidence, edited = "text", None
        try:
            if not self._budget.admits:
                self.abandon(Neutral(Reason.QUEUE_FULL))
                return None
            if _RANDOM.random() >= self._budget.admitted_share:
                self.abandon(Neutral(*_THROTTLED))
                return None
            edited = self._edited(body, headers)
        except Neutral as why:
            self.abandon(why)
        except Unauditable as why:
            self.cannot_judge(why)
        except Exception as error:
            self.abandon(error)
        if self.dialect is None:
            self.abandon(
                Unauditable(
                    *self.http.unjudgeable or (Reason.ENGINE_UNKNOWN, self._destination.why_no_engine())
                )
            )
        kept = body if self.api and len(body) <= MAX_REQUEST_BYTES else b""
        self.charge(len(kept) + _OVERHEAD_BYTES)
        if not self.collecting:
            self.observation = None
            return None
        self.request = kept
        return edited

    def _edited(self, body: bytes, headers: Mapping[str, str]) -> bytes | None:
        if self.http.unjudgeable:
            return None
        if self.api is None:
            raise Unauditable(Reason.UNSUPPORTED_ROUTE, "driftgate cannot read this route's requests")
        if len(body) > MAX_REQUEST_BYTES:
            raise Unauditable(Reason.TOO_LARGE, "the request is over 8 MiB")
        if (fields := parse_object(body)) is None:
            raise Unauditable(*_NOT_JSON)
        traits, dialect, as_sent = self.record.traits, self.dialect, GenerationRequest("chat", fields)
        traits.streamed, traits.tools = bool(APIS[self.api].streams(fields)), as_sent.tools
        traits.options = tuple(sorted(filter(fields.get, (fields.keys() & FIELDS.keys()) - _USUAL_FIELDS)))
        if dialect:
            model = dialect.served_model(as_sent.model)
            traits.model = model if model in dialect.identity.models else None
            self.header_fields = dialect.fields_in_headers(headers)
        request = GenerationRequest.of(self.api, fields | self.header_fields)
        traits.greedy = (dialect.decoding(request) if dialect else request.decoding).greedy
        traits.media = bool(request.images)
        request.require_reproducible()
        if dialect is None:
            return None
        level = self._destination.evidence_level(traits)
        observation = dialect.observe(request, logprobs=level == "logprobs")
        if level == "text" or not dialect.reports_on(request, level):
            return None
        for name, ours in observation.fields.items():
            # Overwriting a badly typed field would turn an invalid request into a valid one.
            if type(fields.get(name, ours)) not in (type(ours), NoneType):
                raise Unauditable(Reason.CLIENT_ERROR, f"{name} has the wrong type")
        edited = dump_quickly(fields | observation.fields)
        self.record.evidence, self.observation = level, observation
        return edited

    def cannot_judge(self, why: Unauditable) -> None:
        self.http.unjudgeable = why.reason, why.detail
        self.record.traits.media = self.record.traits.media or why.reason == Reason.MULTIMODAL

    def answered(self, status: int, streamed: bool = False) -> None:
        """Note the reply's HTTP status. Nothing more is collected unless it is 200."""
        if not self.collecting:
            return
        self.http.status, self.http.streamed = status, streamed
        if status == 200:
            return
        why = failure(status)
        if self.http.unjudgeable == _NOT_JSON:  # no server could have answered it
            self.abandon(Neutral(*_NOT_JSON))
        elif self.api is None and 300 <= status < 400:  # the redirected request may be sampled in its turn
            self.abandon(Neutral(Reason.CLIENT_ERROR, why.detail))
        elif status == 101:
            self.abandon(Unauditable(Reason.UNSUPPORTED_ROUTE, "driftgate cannot read a WebSocket"))
        elif isinstance(why, Refusal):
            self.hold_rule = None  # the client must get the refusal as it came
            self.submit()
        else:
            self.abandon(why)

    def keep(self, payload: bytes) -> None:
        """Add an event's data, or the next part of a plain reply, to the evidence."""
        if not (self.http.streamed and self.api) or PROGRESS.search(payload):
            self._heard = time.monotonic()
        # Catch a server error at once, so that `StepDown` can drop the audit's fields if they cause it.
        if b'"error"' in payload[:_ERROR_WITHIN_BYTES] and len(payload) < LARGE_BYTES:
            status = error_status(parse_object(payload) or {})
            if status and status >= 500:
                self.abandon(failure(status))
        self.charge(len(payload) + PART_OVERHEAD_BYTES)
        if self.collecting:
            self.payloads.append(payload)
            if self.on_payload:
                self.on_payload(payload)
        if len(self.payloads) >= _PAYLOADS_AT_ONCE:
            self._destination.hand_over_payloads(self)

    def keep_event(self, event: Event) -> bytes | None:
        """Collect one event of a stream. Returns its data if that could hold the audit's fields."""
        data = event.data
        if not data:
            self.charge(len(event.raw))
            return None
        if data.strip() == DONE:
            self.submit()  # do not wait for the stream's end: clients hang up on reading [DONE]
            return None
        self.keep(data)
        if event.name in _LAST_EVENTS:
            self.submit()
        return data

    def shown(self, payload: bytes) -> bytes | None:
        """A chunk as the client should see it, or None if it should not. Safe to call in a thread."""
        return payload if self.observation is None else shown(self.api, self.observation, payload)

    def retried(self, refusal: bytes, status: int, streamed: bool = False) -> None:
        """The edited request was refused, and the original got `status`. Its reply cannot be judged."""
        policy, record = self.policy, self.record
        self.observation = None
        if not self.collecting:
            return
        if status != 200:
            self.answered(status)
        elif record.traits.streamed or not (self.dialect and self.dialect.refused_for_nan(refusal)):
            self.cannot_judge(Unauditable(Reason.FIELDS_REFUSED))
            self.answered(status, streamed)
        elif policy.action("health") == "off" or "health" in record.waived:
            self.abandon(Unauditable(Reason.NO_CHECK_APPLIED, "the candidate's logprobs are NaN"))
        else:
            record.outcome, record.findings = "violation", [health.nan_finding(position=0, count=1)]
            record.fingerprint = record.prompt_fingerprint = fingerprint(self.request)
            self.submit()  # the auditor still has to confirm which build is running

    def client_left(self, awaiting_candidate: bool) -> None:
        """What the client was sent is still audited. Does nothing once the reply is complete."""
        if not self.collecting:
            return
        silence, self.http.client_left = time.monotonic() - self._heard, True
        if awaiting_candidate and silence >= self.policy.verdict.stall_seconds:
            self.http.stalled_for = silence
        if self._has_reply:
            self.submit()
        else:
            self.abandon(self.http.why_unfinished)

    def cut_short(self) -> None:
        """Block mode ends the stream. What has come is audited as if its client had left."""
        self.http.client_left = self.http.cut_by_proxy = True
        self.submit()

    @property
    def _has_reply(self) -> bool:
        return self._bytes > len(self.request) + _OVERHEAD_BYTES

    def charge(self, size: int) -> None:
        """Count bytes that are kept for this sample against the queue, and shed it if they do not fit.

        A negative `size` gives bytes back.
        """
        if not self.collecting:
            return
        if self._bytes + size > self._budget.max_reply:
            self.abandon(Unauditable(Reason.TOO_LARGE, "the reply is over --max-reply-mib"))
        elif self._budget.used + size > self._budget.size:
            self.abandon(Unauditable(Reason.QUEUE_FULL))
        else:
            self._bytes += size
            self._budget.used += size

    def submit(self) -> None:
        """The reply is complete: queue it."""
        if self.collecting:
            self.collecting = False
            self._destination.submit(self)
            self.request, self.payloads = b"", []

    def abandon(self, why: Exception) -> None:
        """End a sample whose reply will not be complete. Does nothing once it was submitted or ended."""
        if self.collecting:
            self.collecting = False
            self.end(why)

    def end(self, why: Exception) -> None:
        close_record(self.record, why, self.hold_rule)
        self.release()
        self._destination.end(self)

    def release(self) -> None:
        """The record has its outcome, so give the sample's bytes back to the budget."""
        self._budget.used -= self._bytes
        self.request, self.payloads, self._bytes = b"", [], 0
        self.ended.set()


def shown(
    api: str | None, observation: Observation, payload: bytes, may_hold_gil: bool = False
) -> bytes | None:
    try:
        chunk, write = parse_for_editing(payload, may_hold_gil)
        if chunk is None or not (api and APIS[api].may_hold_evidence(chunk)):
            return payload
        return write(chunk) if observation.hide(chunk) else None
    except Exception:  # the audit parses the same chunk later, and reports the error
        return payload
