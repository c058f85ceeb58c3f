"""A running proxy, as its operator sees and steers it."""

import asyncio
from collections.abc import Callable
from typing import Any

import structlog
from pydantic import BaseModel, ConfigDict

from driftgate.admin.metrics import count_audit
from driftgate.audit import Auditor
from driftgate.meter import Meter
from driftgate.policy import load_policy
from driftgate.relay import Relay
from driftgate.settings import Mode, Rate, ServeSettings

log = structlog.get_logger()


class Adjustable(BaseModel):
    """The settings that can change while it runs."""

    model_config = ConfigDict(extra="forbid", strict=True)

    sample_rate: Rate
    large_sample_rate: Rate
    tools_sample_rate: Rate
    mode: Mode


class Proxy:
    def __init__(self, auditor: Auditor, relay: Relay, extras: Callable[[], dict[str, Any]]) -> None:
        """`extras` gives further keys of the verdict object."""
        self.auditor = auditor
        self.relay = relay
        self._extras = extras
        auditor.recorder.on_record = lambda record: count_audit(relay.meter, record)

    @property
    def settings(self) -> ServeSettings:
        return self.relay.settings

    @property
    def adjustable(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in Adjustable.model_fields}

    def not_ready(self) -> str | None:
        """The reason, or None when it should get traffic."""
        return "draining" if self.relay.draining else None if self.auditor.identified.is_set() else "starting"

    def verdict(self, name: str | None = None) -> dict[str, Any]:
        """`name` is the `--run` that the asker means."""
        relay, unsure = self.relay, None
        if name is not None and name != self.settings.run:
            unsure = "This proxy audits another build than the one that was asked about."
        state = {"breaker": relay.breaker.state, "capture": relay.capture and relay.capture.state}
        return self.auditor.verdict(unsure=unsure) | state | {"settings": self.adjustable} | self._extras()

    async def meter(self) -> Meter:
        """The counts so far, with the present size of each queue."""
        meter, recorder, queue = Meter(), self.auditor.recorder, self.auditor.queue
        meter.update(self.relay.meter)
        meter["requests_in_flight",] = self.relay.in_flight
        meter["queue_audits",], meter["queue_bytes",] = queue["waiting"], queue["bytes"]
        meter["ledger_unsaved_records",], meter["ledger_lost_records",] = recorder.unsaved, recorder.lost
        return meter

    async def adjust(self, changes: dict[str, Any]) -> None:
        """Raises `ValidationError`, and then changes nothing."""
        chosen = Adjustable.model_validate(self.adjustable | changes).model_dump()
        self.relay.use(self.settings.model_copy(update=chosen))
        log.warning("settings changed", **chosen)

    async def reload_policy(self) -> bool:
        """Says whether its rules changed. Raises `ConfigError`, and then the old policy stays in force."""
        before = self.auditor.policy.hash
        self.auditor.use_policy(await asyncio.to_thread(load_policy, self.settings.policy))
        await self.auditor.recorder.settle()
        log.warning("policy reloaded", hash=self.auditor.policy.hash)
        return self.auditor.policy.hash != before
