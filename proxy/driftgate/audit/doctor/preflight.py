"""The cheap trials, run in the background of `serve` on each new pair of builds. They only inform."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Self

import structlog

from driftgate.audit.doctor import prompts, reporting
from driftgate.audit.doctor.result import PAIR, Result, any_unfit, attempt
from driftgate.audit.doctor.subject import Subject, choose_models
from driftgate.core.evidence import Unauditable
from driftgate.core.wire.jsontext import Json
from driftgate.engines import OBSERVED_TOP_K, Engine, Server
from driftgate.engines.tasks import cancel_all
from driftgate.settings import ServeSettings

RETRY_SECONDS = 60.0
"""How long until the trials are repeated, if a server was down or busy during one."""

log = structlog.get_logger()


class Preflight:
    """An async context manager that runs the trials in a background task while it is open."""

    def __init__(self, settings: ServeSettings, candidate: Server, reference: Server) -> None:
        self._settings = settings
        self._candidate = candidate
        self._reference = reference
        self._state = "off" if settings.preflight == "off" else "waiting"
        self._results: list[Result] = []
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def report(self) -> Json:
        return {"state": self._state, "results": [asdict(result) for result in self._results]}

    async def __aenter__(self) -> Self:
        if self._state != "off":
            for server in (self._candidate, self._reference):
                server.on_change = partial(self._on_change, server.on_change)
            self._task = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel_all(self._task)

    def _on_change(self, tell_auditor: Callable[[], None]) -> None:
        tell_auditor()
        self._state, self._results = "waiting", []
        self._changed.set()

    async def _watch(self) -> None:
        while True:
            self._changed.clear()
            if self._candidate.engine and self._reference.engine:
                await self._run(self._candidate.engine, self._reference.engine)
            again = any(result.measured.get("may_pass") for result in self._results)
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS if again else None):
                    await self._changed.wait()

    async def _run(self, ours: Engine, theirs: Engine) -> None:
        self._state = "running"
        try:
            results = [reporting.identity(ours), reporting.identity(theirs), *await self._try(ours, theirs)]
        except Exception as error:  # a bug here must not end the watch
            log.error("preflight broke", error=type(error).__name__)
            self._state = "failed"
            return
        if self._changed.is_set():  # the build changed during the trials
            return
        for each in results:
            if each.status in ("gap", "unfit") and each not in self._results:
                about = {"trial": each.trial, "server": each.server, "status": each.status}
                log.warning("preflight", **about, detail=each.detail, fix=each.fix)
        self._state, self._results = "done", results

    async def _try(self, ours: Engine, theirs: Engine) -> list[Result]:
        settings = self._settings
        if ours.loads_on_demand and len(ours.identity.models) > 1:
            fix = "Run driftgate doctor --model NAME."
            return [Result("model", PAIR, "unknown", "the candidate lists several models", fix)]
        try:
            models = choose_models(ours, theirs, None, settings.model_map)
        except Unauditable as why:
            return [Result("model", PAIR, "unfit", str(why))]
        candidate = Subject(ours, models[0], OBSERVED_TOP_K)
        reference = Subject(theirs, models[1], settings.reference_top_k)
        results = await attempt("tokenizer", PAIR, ours.connection, prompts.tokenizer(candidate, reference))
        if not any_unfit(results):
            results += await attempt(
                "template", PAIR, ours.connection, prompts.template(candidate, reference)
            )
        for subject in (candidate, reference) if settings.evidence == "logprobs" else (reference,):
            # Audits need the kind too, and share this answer.
            await subject.engine.learn_logprob_kind(subject.model)
            results.append(reporting.kind_of_logprobs(subject, subject.engine.logprob_kind))
        return results
