"""What the admin routes can read and change in a running proxy."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import structlog
from pydantic import BaseModel, ConfigDict

from driftgate.core.policy import load_policy
from driftgate.core.setting_types import Rate
from driftgate.serve.admin.metrics import count_audit
from driftgate.serve.ipc import AuditServer
from driftgate.serve.meter import Meter
from driftgate.settings import Mode, ServeSettings

log = structlog.get_logger()


class Adjustable(BaseModel):
    """The settings that can change while the proxy runs."""

    model_config = ConfigDict(extra="forbid", strict=True)

    sample_rate: Rate
    large_sample_rate: Rate
    tools_sample_rate: Rate
    mode: Mode


class Proxy:
    def __init__(self, audit_server: AuditServer, extras: Callable[[], dict[str, Any]]) -> None:
        """`extras` gives further keys of the verdict object."""
        self.audit_server = audit_server
        self.auditor = audit_server.auditor
        self.draining = self._was_ready = False
        self._extras = extras
        self.auditor.recorder.on_record = lambda record: count_audit(audit_server.meter, record)

    @property
    def settings(self) -> ServeSettings:
        return self.audit_server.settings

    @property
    def adjustable(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in Adjustable.model_fields}

    def not_ready(self) -> str | None:
        """Why the proxy should get no traffic, or None if it is ready."""
        recorder = self.auditor.recorder
        started = self.auditor.identified.is_set() and self.audit_server.relays
        if self.settings.breaker_scope != "run" and recorder.run.tripped and not self._was_ready:
            # Wait for the run's history, which says whether the failure is this replica's or its models'.
            started = started and (recorder.run.loaded or bool(recorder.problem))
        self._was_ready |= bool(started)
        return "draining" if self.draining else None if started else "starting"

    async def verdict_for_gate(self, name: str | None = None) -> dict[str, Any]:
        """The verdict for a rollout gate. A promotion is final, so a pass first syncs with the ledger."""
        statement, asked, recorder = self.verdict(name), time.monotonic(), self.auditor.recorder
        if statement["verdict"] != "pass":
            return statement
        await recorder.settle()
        run = recorder.run
        behind = run.synced_at < asked or (run.stored and run.stored.successor)
        return self.verdict(name, "The ledger has not confirmed the pass just now." if behind else None)

    def verdict(self, name: str | None = None, why_no_pass: str | None = None) -> dict[str, Any]:
        """`name` is the `--run` that the caller asks about. A `why_no_pass` holds back a pass."""
        settings, gauges, why_undecided = self.settings, self.audit_server.gauges, None
        if name is not None and name != settings.run:
            why_undecided = "This proxy audits another build than the one that was asked about."
        statement = self.auditor.verdict(why_no_pass, why_undecided)
        statement["queue"]["bytes"] = gauges["queue_bytes"]
        statement["ledger"]["lost"] += int(self.audit_server.meter["ledger_lost_records",])
        action = settings.on_fail if settings.mode == "block" else "continue"
        return statement | {
            "breaker": {
                "tripped": action != "continue" and self.audit_server.tripped,
                "on_fail": action,
                "scope": settings.breaker_scope,
                "blamed": [
                    name for each in self.auditor.recorder.run.tally.culprits.values() for name in each.named
                ],
                "models": list(self.audit_server.stopped_models) if action != "continue" else [],
            },
            "relay": {
                "workers": self.audit_server.relays,
                "requests": gauges["requests_in_flight"],
                "tasks": gauges["tasks"],
            },
            "replica": settings.replica_name,
            "settings": self.adjustable,
            **self._extras(),
        }

    async def meter(self) -> Meter:
        """The counts so far, with the present size of each queue."""
        await self.audit_server.sync()
        meter, recorder = Meter(), self.auditor.recorder
        meter.update(self.audit_server.meter)
        meter.update({(name,): value for name, value in self.audit_server.gauges.items()})
        meter["queue_audits",] = self.auditor.queue["waiting"]
        meter["ledger_unsaved_records",] = recorder.unsaved
        meter["ledger_lost_records",] += recorder.lost
        return meter

    async def reset_breaker(self) -> bool:
        """A failed run stays failed, so a reset begins a new one. False if the run had not failed."""
        recorder = self.auditor.recorder
        if not (self.audit_server.tripped or recorder.run.tally.fail.failed):
            return False
        log.warning("breaker reset")
        await recorder.start_afresh()
        return True

    async def adjust(self, changes: dict[str, Any]) -> None:
        """Change adjustable settings. On `ValidationError`, none is changed."""
        chosen = Adjustable.model_validate(self.adjustable | changes).model_dump()
        self.audit_server.use(self.settings.model_copy(update=chosen))
        log.warning("settings changed", **chosen)

    async def reload_policy(self) -> bool:
        """Returns whether the rules changed. On `ConfigError`, the old policy stays in force."""
        before = self.auditor.policy.hash
        self.auditor.use_policy(await asyncio.to_thread(load_policy, self.settings.policy))
        await self.auditor.recorder.settle()
        log.warning("policy reloaded", hash=self.auditor.policy.hash)
        return self.auditor.policy.hash != before
