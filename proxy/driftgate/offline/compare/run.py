"""Runs `compare`: picks the job from `jobs`, judges each recorded item once, and stores the records."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import asdict, dataclass
from typing import Any

from driftgate.audit.calls.session import ReferenceServer
from driftgate.audit.conclude import Choice, conclude
from driftgate.audit.outcome import close_record
from driftgate.audit.pipeline import Pipeline
from driftgate.core.checks import health
from driftgate.core.config import ConfigError, printable
from driftgate.core.evidence import (
    AuditError,
    Binding,
    Progress,
    Reason,
    Record,
    Traits,
    Transcript,
    Unauditable,
)
from driftgate.core.policy import Policy, run_checks
from driftgate.core.verdict import FixedSet
from driftgate.engines import Prober, Server
from driftgate.offline.compare import jobs
from driftgate.runs.ledger import Ledger, LedgerError
from driftgate.runs.recorder import log_audit
from driftgate.runs.recordings import Item, Recording
from driftgate.settings import CompareSettings

MIN_LOOP_TOKENS = 8


@dataclass(frozen=True, slots=True)
class _Plan:
    name: str
    compare: Callable[..., Awaitable[None]]
    recordings: Sequence[Recording]
    """The reference's recording, then the candidate's. A live side has none."""
    live: Server | None

    @property
    def live_candidate(self) -> bool:
        return self.live is not None and self.live.connection.role == "candidate"


async def compare(
    settings: CompareSettings,
    policy: Policy,
    recordings: Sequence[Recording],
    resume: bool,
    report: Callable[[Progress], None],
) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        plan = _plan(settings, recordings)
        if plan.live:
            stack.push_async_callback(plan.live.close)
            await plan.live.identify()
            _require_same_control(plan)
            if (engine := plan.live.engine) and not isinstance(engine, Prober):
                raise ConfigError(
                    f"compare sends prompts of token ids, which the {engine.name} dialect does not take"
                )
        ledger = stack.enter_context(closing(Ledger(settings.ledger)))
        try:
            return await _Comparison(settings, policy, plan).run(ledger, resume, report)
        except LedgerError as error:
            raise ConfigError(f"the ledger cannot be used: {error}") from error


def _plan(settings: CompareSettings, recordings: Sequence[Recording]) -> _Plan:
    timeout, paired = settings.reference_timeout, len(recordings) == 2
    if (
        len(recordings) > 2
        or (settings.candidate and (paired or settings.reference))
        or not (paired or settings.candidate or settings.reference)
    ):
        raise ConfigError(
            "compare takes two recordings, or one with --candidate, or one or two with --reference"
        )
    if paired:
        _require_same_requests(*recordings)
    if settings.candidate:
        live = settings.connect("candidate", timeout)
        return _Plan("golden rows", jobs.golden_rows, recordings, live)
    if not settings.reference:
        return _Plan("two runs", jobs.two_runs, recordings, None)
    live = settings.connect("reference", timeout)
    if paired:
        return _Plan("control, candidate, control", jobs.control_candidate_control, recordings, live)
    return _Plan("recorded candidate", jobs.on_live_reference, recordings, live)


def _require_same_requests(first: Recording, second: Recording) -> None:
    if first.digest == second.digest:
        raise ConfigError("a recording compared with itself shows nothing. Record a second run.")
    if first.origin.source != second.origin.source:
        raise ConfigError(
            "a golden file cannot be paired with a recording. Compare it with a live --candidate."
        )
    for has, lacks in ((first, second), (second, first)):
        if missing := [key for key in has if key not in lacks]:
            raise ConfigError(
                f"{lacks.name}: dropped request: it lacks {len(missing):,} of those in {has.name}, "
                f"the first from {printable(has[missing[0]].source)}. Record both from the same logs."
            )


def _require_same_control(plan: _Plan) -> None:
    control, engine = plan.recordings[0], plan.live.engine if plan.live else None
    if len(plan.recordings) == 2 and engine and str(engine.identity) != control.origin.identity:
        raise ConfigError(
            f"foreign identity: {control.name} is of {printable(control.origin.identity)}, but "
            "--reference is "
            f"{printable(str(engine.identity))}. Give the control's recording first, and bring that build "
            "back."
        )


class _Comparison:
    def __init__(self, settings: CompareSettings, policy: Policy, plan: _Plan) -> None:
        self._settings = settings
        self._plan = plan
        self._live = ReferenceServer(plan.live, settings, serves_users=False) if plan.live else None
        engine = plan.live.engine if plan.live else None
        identity = str(engine.identity) if engine else None
        sides = [(f"recording {each.digest[:16]}", each.origin.identity) for each in plan.recordings]
        judged = plan.recordings[-1].origin
        self._build = settings.run, judged.run, judged.identity, judged.version
        if plan.live and plan.live_candidate:
            sides.append((plan.live.connection.url, identity or ""))
            self._build = settings.run, "", identity or "", engine.identity.version if engine else ""
        elif plan.live and len(sides) == 1:
            sides.insert(0, (plan.live.connection.url, identity or ""))
        (reference_url, reference), (candidate_url, candidate) = sides
        self._binding = Binding(
            "compare",
            settings.run,
            policy.hash,
            candidate_url,
            reference_url,
            candidate,
            reference,
            f"{plan.name} {settings.model} {settings.model_map}",
        )
        self._policy = policy
        self._waived = policy.waived(self._build, time.time())

    async def run(self, ledger: Ledger, resume: bool, report: Callable[[Progress], None]) -> dict[str, Any]:
        recordings = self._plan.recordings
        run = ledger.open_run(self._binding, self._policy, resume)
        unrecorded = max(each.failed for each in recordings)
        left_out = max(sum(each.left_out.values()) for each in recordings)
        result = FixedSet(len(recordings[0]), unrecorded, left_out, self._policy.verdict.needed_coverage)
        done = set()
        for earlier in ledger.records(run.id):
            if earlier.outcome != "error":  # an item that ended in an error is tried again
                result.add(earlier)
                done.add(earlier.item)

        def end(record: Record, why: Exception | None) -> None:
            if why and not isinstance(why, Unauditable | AuditError):
                raise why
            close_record(record, why)
            if record.reason != Reason.SHUTDOWN:  # a resumed comparison takes that item up again
                ledger.append(run, [record])
                log_audit(record, run.id)
                result.add(record)
                report(Progress(sum(result.outcomes.values()) / result.size, result.outcomes))

        pipeline = Pipeline(self._examine, end)
        for key in recordings[0]:
            if key not in done:
                pipeline.put(Record(item=key, waived=self._waived))
        pipeline.start(self._settings.reference_concurrency)
        try:
            await pipeline.finish()
        finally:
            await pipeline.stop()
        stated = result.statement([caveat for each in recordings if (caveat := each.origin.caveat)])
        if stated["verdict"] == "pass":  # tell the ledger that no item is missing; its records cannot show it
            ledger.finish_shard(run.id, 0)
        return stated | {
            "job": self._plan.name,
            "policy": self._policy.description,
            "recordings": [
                {
                    "file": each.name,
                    "digest": each.digest,
                    "left_out": each.left_out,
                    **each.origin.model_dump(mode="json"),
                }
                for each in recordings
            ],
            "waivers": self._policy.waiver_states(self._build, time.time()),
            "run": {"id": run.id, **asdict(run.binding)},
        }

    async def _examine(self, record: Record) -> None:
        items = [recording[record.item or ""] for recording in self._plan.recordings]
        item, served = items[-1], items[-1].served
        record.time, record.source = time.time(), printable(item.source)
        record.traits = Traits(
            item.endpoint, prompt_tokens=len(served.prompt_ids), reply_tokens=len(served.token_ids)
        )
        policy = self._policy.without(self._waived)
        choice = Choice(
            served,
            {}
            if self._plan.live_candidate
            else run_checks({"health": health.check}, Transcript(served), policy),
        )
        problem: Unauditable | AuditError | None = None
        try:
            if items[0].served.non_finite and (len(items) == 2 or self._plan.live_candidate):
                raise Unauditable(Reason.REFERENCE_NAN, "the recorded reference has NaN logprobs")
            session = None
            if self._live:
                models = self._plan.recordings[-1].origin.models
                session = await self._live.session(models, self._settings.model or item.model, record.cost)
            await self._plan.compare(jobs.Job(policy, choice.judgement, session), *items)
        except (Unauditable, AuditError) as why:
            problem = why
        conclude(record, [choice], problem, empty=item.text is not None and not item.text.strip())
        if record.outcome == "clean" and _degenerate(item):
            raise Unauditable(
                Reason.DEGENERATE_REPLY, "the reply only repeats itself, so a match shows nothing"
            )


def _degenerate(item: Item) -> bool:
    ids = [row.token for row in item.rows]
    looping = len(ids) >= MIN_LOOP_TOKENS and any(ids[period:] == ids[:-period] for period in (1, 2, 3))
    return looping or all(row.logprob == 0 and len(row.top) <= 1 for row in item.rows)
