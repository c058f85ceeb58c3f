"""Sends a drill's requests to the candidate in batches, until the verdict is decided or the time is up."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from driftgate.audit import Auditor
from driftgate.core.config import ConfigError
from driftgate.core.evidence import DRILL, Progress, Record, Traits, fingerprint
from driftgate.core.wire.jsontext import dump
from driftgate.offline.drill.kinds import Kind, kinds_for
from driftgate.offline.drill.plan import Plan
from driftgate.offline.drill.target import whole_target
from driftgate.offline.replay.generate import send
from driftgate.offline.replay.shards import WHOLE, finish
from driftgate.settings import DrillSettings

MAX_REQUESTS = 2000
_GIVE_UP_AFTER = 20
_ENOUGH_TO_FAIL = 300
"""A drill that cannot pass still sends this many requests, since a sampler fault can be slow to show."""


class Drill:
    def __init__(self, auditor: Auditor, settings: DrillSettings, report: Callable[[Progress], None]) -> None:
        self._auditor, self._settings, self._report = auditor, settings, report
        self._rng = random.Random(settings.seed)
        self._started = time.monotonic()
        self._sent = self._load = 0

    async def run(self) -> dict[str, Any]:
        auditor, settings = self._auditor, self._settings
        await auditor.ready()
        candidate, reference = auditor.candidate.engine, auditor.reference.engine
        if candidate is None or reference is None:
            raise ConfigError(str(auditor.candidate.trouble or auditor.reference.trouble))
        run, stopped = auditor.recorder.run, f"its {settings.seconds:,g} s were up. See --seconds"
        plan = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._started + settings.seconds - time.monotonic()):
                target = await whole_target(candidate, settings.model, reference)
                run = auditor.recorder.run
                plan = Plan(kinds_for(target), self._rng, run.policy.verdict.waived_traffic)
                await auditor.baseline_checked()
                while not (why := self._why_stop(plan)):
                    if not (batch := plan.next_batch(settings.concurrency)):
                        why = "no kind of request could be judged"
                        break
                    async with asyncio.TaskGroup() as tasks:
                        for kind in batch:
                            tasks.create_task(self._try(plan, kind, target.models[0]))
                stopped = why
        await auditor.recorder.settle()
        why_no_pass: str | None
        if auditor.recorder.run is not run:
            why_no_pass = "A server was replaced during the drill."
        elif plan:
            why_no_pass = plan.why_no_pass()
        else:
            why_no_pass = "The time was up before the candidate had answered the first questions."
        if why_no_pass is None:
            await finish(auditor.recorder, WHOLE)
        account = {
            "requests": self._sent,
            "seed": settings.seed,
            "stopped": stopped,
            "kinds": plan.table() if plan else [],
        }
        return auditor.verdict(why_no_pass, unread={}) | {"drill": account}

    def _why_stop(self, plan: Plan) -> str | None:
        run = self._auditor.recorder.run
        if run.tally.fail.failed:
            return "the verdict was decided"
        if run.fold.overview.failures_in_a_row >= _GIVE_UP_AFTER:
            return f"{_GIVE_UP_AFTER} audits in a row could not finish"
        if self._sent >= MAX_REQUESTS:
            return f"it had sent {MAX_REQUESTS:,} requests"
        if not plan.is_complete:
            return None
        if plan.why_no_pass():
            return "more requests could not earn a pass" if self._sent >= _ENOUGH_TO_FAIL else None
        passed = run.tally.proves_budget() and self._auditor.verdict(unread={})["verdict"] == "pass"
        return "the verdict was decided" if passed else None

    async def _try(self, plan: Plan, kind: Kind, model: str | None) -> None:
        """A conversation's steps go one after another, as its client would send them."""
        auditor, seen, samples = self._auditor, plan.kinds[kind], []
        seen.sent += 1
        source = f"{kind.name} #{seen.sent}"
        for step in kind.requests(self._rng, model, stream=seen.sent % 2 == 1):
            body, self._sent = dump(step), self._sent + 1
            record = Record(
                traits=Traits(kind.api, len(body), self._load, ("base", DRILL)),
                source=source,
                item=fingerprint(body),
            )
            self._load += 1
            try:
                samples.append(await send(auditor, record, body))
            finally:
                self._load -= 1
        for sample, collector in samples:
            await sample.recorded.wait()
            collector.release()
            plan.note(kind, sample.record)
            spent = (time.monotonic() - self._started) / self._settings.seconds
            self._report(Progress(spent, sample.run.tally.outcomes, kind.name))
