"""Runs every trial in order, and skips those of a server that an earlier trial has ruled out."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict

from driftgate.audit.doctor import cache, chosen, numbers, parser, prompts, reporting, scoring
from driftgate.audit.doctor.advice import Advice, advise, mismatch
from driftgate.audit.doctor.experts import has_experts
from driftgate.audit.doctor.result import PAIR, Result, any_unfit, attempt
from driftgate.audit.doctor.subject import Subject, choose_models
from driftgate.core.evidence import Unauditable
from driftgate.core.policy import Policy, load_policy
from driftgate.core.wire.jsontext import Json
from driftgate.engines import OBSERVED_TOP_K, Server
from driftgate.settings import DoctorSettings

TRIALS = (
    *("identity", "model", "generation", "tokenizer", "template", "token_ids", "logprobs", "top_k"),
    *("scoring", "alignment", "self_agreement", "chosen_ids", "neighbour", "salt", "cold_cache"),
    *("determinism", "closeness", "parser"),
)
"""The trials, in the order in which the report shows them."""


async def check_up(settings: DoctorSettings, starting: Callable[[str], object] = str) -> Json:
    """Run the trials, and return what `--json` prints. `starting` is called with each trial's name."""
    policy, timeout = load_policy(settings.policy), settings.timeout
    ours = settings.connect("candidate", timeout)
    theirs = settings.connect("reference", timeout)
    checkup = _Checkup(settings, policy, starting)
    try:
        advice = await checkup.run(ours, theirs)
    finally:
        await ours.close()
        await theirs.close()
    results = sorted(checkup.results, key=lambda result: TRIALS.index(result.trial))
    return {
        "fit": not any_unfit(results),
        "results": [asdict(result) for result in results],
        "advice": advice and asdict(advice),
    }


class _Checkup:
    def __init__(self, settings: DoctorSettings, policy: Policy, starting: Callable[[str], object]) -> None:
        self.results: list[Result] = []
        self._settings = settings
        self._policy = policy
        self._starting = starting

    async def run(self, ours: Server, theirs: Server) -> Advice | None:
        await asyncio.gather(ours.identify(), theirs.identify())
        self.results += map(_identity, (ours, theirs))
        if ours.engine is None or theirs.engine is None:
            return None
        try:
            models = choose_models(ours.engine, theirs.engine, self._settings.model, self._settings.model_map)
        except Unauditable:
            listed = self._settings.model in (None, *ours.engine.identity.models)
            detail = "the reference does not list the model" if listed else "neither server lists the model"
            fix = "Give --model, or --model-map CANDIDATE_NAME=REFERENCE_NAME."
            self.results.append(Result("model", PAIR, "unfit", detail, fix))
            return None
        candidate = Subject(ours.engine, models[0], OBSERVED_TOP_K)
        reference = Subject(theirs.engine, models[1], self._settings.reference_top_k)
        for subject in (candidate, reference):
            await self._try("generation", subject, reporting.generation(subject))
        if any_unfit(self.results):
            return None
        if has_experts(candidate, reference) and "policy" not in self._settings.model_fields_set:
            self._policy = load_policy("moe")
        await self._try_all(candidate, reference)
        for server, subject in ((ours, candidate), (theirs, reference)):
            await server.identify()
            if server.problem or server.engine is not subject.engine:
                detail = "it went down or was replaced during the trials"
                self.results.append(subject.found("identity", "unfit", detail))
        return None if any_unfit(self.results) else await advise(candidate, reference, self.results)

    async def _try_all(self, candidate: Subject, reference: Subject) -> None:
        alone = self._settings.audits_itself
        if alone:
            why = "the candidate is its own reference, so its weights and its template are not compared"
            fix = "Record a trusted build with driftgate record --drill, and give that file as --baseline."
            self.results.append(Result("template", PAIR, "gap", why, fix))
        else:
            await self._try("tokenizer", candidate, prompts.tokenizer(candidate, reference), PAIR)
        same_tokens = not (alone or any_unfit(self.results))
        if same_tokens:
            await self._try("template", candidate, prompts.template(candidate, reference), PAIR)
        has_numbers = [await self._try_server(subject) for subject in (candidate, reference)]
        self.results += mismatch(candidate, reference, self.results)
        if all(has_numbers) and same_tokens:
            await self._try(
                "closeness", candidate, numbers.closeness(candidate, reference, self._policy), PAIR
            )
        await self._try("parser", reference, parser.parser(reference))
        if has_numbers[1]:
            await self._try("scoring", reference, scoring.scoring(reference, self._policy))
            await self._try_chosen_ids(reference)

    async def _try_server(self, subject: Subject) -> bool:
        """Run one server's trials. Returns whether it gives logprobs that further trials can use."""
        await self._try("top_k", subject, reporting.largest_top_k(subject))
        if subject.top_k and any_unfit(await self._try("logprobs", subject, reporting.logprobs(subject))):
            return False
        (ids,) = await self._try("token_ids", subject, reporting.token_ids(subject))
        await self._try("salt", subject, cache.cold_cache(subject))
        if not (subject.top_k and ids.measured.get("logprobs", True)):
            return False
        await self._try("determinism", subject, numbers.determinism(subject, self._policy))
        return True

    async def _try_chosen_ids(self, reference: Subject) -> None:
        if self._settings.audits_itself:
            self.results.append(
                reference.found("chosen_ids", "unknown", "not tried, as it can disturb clients")
            )
            return
        if self._settings.probe == "top-k":
            why = "not tried, under --probe top-k"
            self.results.append(reference.found("chosen_ids", "unknown", why, spared=True))
            return
        (result,) = await self._try("chosen_ids", reference, chosen.chosen_ids(reference))
        if result.status == "ok":
            await self._try("neighbour", reference, chosen.neighbour(reference))

    async def _try(
        self, trial: str, subject: Subject, work: Awaitable[Result | list[Result]], server: str | None = None
    ) -> list[Result]:
        server = server or subject.role
        self._starting(f"{trial} of the {server}")
        results = await attempt(trial, server, subject.engine.connection, work)
        self.results += results
        return results


def _identity(server: Server) -> Result:
    if server.engine:
        return reporting.identity(server.engine)
    return Result("identity", server.connection.role, "unfit", str(server.problem))
