"""One sampled request, from its arrival until its reply is complete. None of it waits for anything."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from driftgate.checks import health
from driftgate.engines import Engine, Observation
from driftgate.evidence import AuditError, EvidenceLevel, Record, Unauditable, fingerprint
from driftgate.policy import Policy
from driftgate.wire.jsontext import dump, parse_for_editing
from driftgate.wire.reply import failure
from driftgate.wire.request import Api, GenerationRequest

MAX_REQUEST_BYTES = 8 << 20
"""A larger request is not parsed: it would stall other streams, and is too long to score anyway."""

_OVERHEAD_BYTES = 1024


@dataclass(slots=True)
class Budget:
    """Memory for sampled requests and replies, from their first byte to the end of their audit."""

    size: int
    max_reply: int
    used: int = 0


class Collector(ABC):
    """No method raises: whatever goes wrong ends the audit, and leaves the client's request alone."""

    def __init__(
        self, api: Api, record: Record, engine: Engine | None, policy: Policy, budget: Budget
    ) -> None:
        self.api = api
        self.record = record
        self.engine = engine
        self.policy = policy
        self.request = b""
        self.payloads: list[bytes] = []
        self.collecting = True
        self.withholds: Callable[[Record], bool] | None = None
        """Set by whoever holds the reply back, so that the record can say what became of it."""
        self.ended = asyncio.Event()
        """Set once the record has its outcome."""
        self.recorded = asyncio.Event()
        """Set once the verdict includes it."""
        self._budget = budget
        self._observation: Observation | None = None
        self._bytes = 0

    def observe(self, body: bytes, level: EvidenceLevel, unknown: str | None) -> bytes | None:
        """The request with the audit's fields added. None if it cannot be audited, which ends the sample.

        `unknown` says why there is no engine, if there is none.
        """
        try:
            if len(body) > MAX_REQUEST_BYTES:
                raise Unauditable("too_large", "the request is over 8 MiB")
            request = GenerationRequest.parse(self.api, body)
            traits, engine = self.record.traits, self.engine
            traits.streamed, traits.tools = request.streamed, request.tools
            traits.greedy = (engine.decoding(request) if engine else request.decoding).greedy
            request.require_plain_tokens()
            if engine is None:
                raise Unauditable("engine_unknown", unknown)
            if not engine.reports_on(request) or (level == "ids" and not engine.gives_bare_ids):
                level = "text"
            self.record.evidence = level
            observation = engine.observe(request, logprobs=level == "logprobs")
            self._observation = None if level == "text" else observation
            observed = body if level == "text" else dump(request.sent | observation.fields)
            self.charge(len(body) + _OVERHEAD_BYTES)
        except Exception as error:
            self.abandon(error)
        if not self.collecting:
            return None
        self.request = body
        return observed

    def keep(self, payload: bytes) -> None:
        """Add one chunk of the reply to the evidence."""
        self.charge(len(payload))
        if self.collecting:
            self.payloads.append(payload)

    def shown(self, payload: bytes) -> bytes | None:
        """A chunk as the client should see it, or None if it should not. Safe to call in a thread."""
        return payload if self._observation is None else shown(self.api, self._observation, payload)

    def refused(self, refusal: bytes, original_status: int) -> None:
        """End a sample whose observed request was refused, now that the original has been tried too."""
        policy, record = self.policy, self.record
        if original_status != 200:
            self.abandon(failure(original_status))
        elif record.traits.streamed or not (self.engine and self.engine.refused_for_nan(refusal)):
            self.abandon(Unauditable("fields_refused"))
        elif policy.action("health") == "off" or "health" in record.waived:
            self.abandon(Unauditable("no_check_applied", "the candidate's logprobs are NaN"))
        elif self.collecting:
            record.outcome, record.findings = "violation", [health.nan_finding(position=0, count=1)]
            record.fingerprint = record.prompt_fingerprint = fingerprint(self.request)
            self.submit()  # there is nothing to examine, but it must be found to be this build's

    def fits(self, size: int) -> bool:
        return self._bytes + size <= self._budget.max_reply

    def charge(self, size: int) -> None:
        """Count bytes that are kept for this sample against the queue, and shed it if they do not fit."""
        if not self.collecting:
            return
        if not self.fits(size):
            self.abandon(Unauditable("too_large", "the reply is over --max-reply-mib"))
        elif self._budget.used + size > self._budget.size:
            self.abandon(Unauditable("queue_full"))
        else:
            self._bytes += size
            self._budget.used += size

    def submit(self) -> None:
        """The reply is complete: queue it."""
        if self.collecting:
            self.collecting = False
            self._enqueue()

    def abandon(self, why: Exception) -> None:
        """End a sample whose reply will not be complete. Does nothing once it was submitted or ended."""
        if self.collecting:
            self.collecting = False
            self.end(why)

    def end(self, why: Exception | None = None) -> None:
        """Close the record: with the outcome that it holds, or with the one that `why` stands for."""
        record = self.record
        if isinstance(why, Unauditable | AuditError):
            record.end_with(why)
        elif why is not None:
            record.outcome, record.reason, record.detail = "error", "internal", _where(why)
        record.withheld = self.withholds is not None and self.withholds(record)
        self._release()
        self._file()

    def _release(self) -> None:
        self._budget.used -= self._bytes
        self.request, self.payloads, self._bytes = b"", [], 0
        self.ended.set()

    @abstractmethod
    def _enqueue(self) -> None:
        """Have the complete reply audited."""

    @abstractmethod
    def _file(self) -> None:
        """Have the closed record stored and counted."""


def shown(api: Api, observation: Observation, payload: bytes, alone: bool = False) -> bytes | None:
    try:
        chunk, write = parse_for_editing(payload, alone)
        if chunk is None or (api != "responses" and "choices" not in chunk):
            return payload
        return write(chunk) if observation.hide(chunk) else None
    except Exception:  # the audit meets the same chunk, and reports it
        return payload


def _where(error: Exception) -> str:
    """Names a bug by its type and place. Its message could quote a prompt."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    place = f" in {trace.tb_frame.f_code.co_qualname}, line {trace.tb_lineno}" if trace else ""
    return type(error).__name__ + place
