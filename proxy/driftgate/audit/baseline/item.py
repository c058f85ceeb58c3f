"""Sends one recorded request to the candidate, and compares its prompt's ids and its logprobs.

Two greedy replies can be compared only up to their first differing token. From there, the candidate is sent
the recorded tokens as a prompt, until enough positions have been compared.
"""

from collections.abc import Mapping
from dataclasses import replace

from driftgate.audit.calls.session import model_there
from driftgate.audit.conclude import Choice, conclude
from driftgate.audit.references import judge_against
from driftgate.audit.references.recorded import RecordedReference
from driftgate.core.apis.asked import asked
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks import CheckResult, health, prompt
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.checks.result import shared_positions
from driftgate.core.evidence import Finding, Neutral, Reason, Record, Served, Transcript, Unauditable
from driftgate.core.policy import Policy, run_checks
from driftgate.core.wire.jsontext import without
from driftgate.engines import OBSERVED_TOP_K, Engine
from driftgate.engines.spelling import with_real_ids
from driftgate.runs.recordings import Item, Origin

POSITIONS = 32
_MAX_CALLS = 4
_NOT_SENT = ("max_completion_tokens", "min_tokens", "stop")


def ends_by_itself(item: Item) -> bool:
    """Whether the recorded reply ended on an end token, before its limit."""
    limit = item.request.get("max_completion_tokens") or item.request.get("max_tokens") or 0
    early = item.text_is == "whole" and len(item.rows) < limit and not item.request.get("stop_token_ids")
    return early and bool(SPECIAL.fullmatch(item.rows[-1].piece))


def opens_json(item: Item) -> bool:
    """Whether the request demands a JSON object, and the recorded reply began one at once."""
    request = GenerationRequest(item.endpoint, item.request)
    schema = asked(request).schema
    wants_object = isinstance(schema, dict) and schema.get("type") == "object" and not request.tools
    return wants_object and item.rows[0].piece.lstrip().startswith("{")


class ItemComparison:
    def __init__(
        self, item: Item, origin: Origin, engine: Engine, policy: Policy, model_map: Mapping[str, str]
    ) -> None:
        self._item, self._recorded = item, item.served
        self._engine, self._policy = engine, policy
        self._same_engine = origin.identity.partition(" ")[0] == engine.name
        backward = {there: name for name, there in model_map.items()}
        try:
            self._model = model_there(
                item.model, origin.models, engine.identity.models, backward, "candidate"
            )
        except Unauditable as why:  # such as an adapter that this server was not given
            raise Neutral(why.reason, why.detail) from None
        if (context := engine.identity.context) and len(item.prompt_ids) + POSITIONS >= context:
            raise Neutral(Reason.TOO_LONG, "the recorded prompt is longer than the candidate's context")
        if not (tokenizer := engine.tokenizer(self._model)):
            raise Unauditable(Reason.NO_TOKEN_IDS, "a baseline holds token ids, and the candidate tells none")
        self._tokenizer = tokenizer

    async def run(self, record: Record) -> None:
        """A finding counts only if it shows twice, since a batch can add noise."""
        choice = await self._compare()
        if choice.suspect:
            choice = await self._compare()
        traits = record.traits
        traits.model, traits.prompt_tokens = self._model, len(self._item.prompt_ids)
        try:
            conclude(record, [choice], None, empty=False)
        except Unauditable as why:
            if why.reason != Reason.NO_CHECK_APPLIED:
                raise
            if "prompt" not in record.choices[0].measures:
                raise Neutral(why.reason, "another engine may render this request otherwise") from None

    async def _compare(self) -> Choice:
        """The logprobs of a steered reply are not compared, since a grammar may have changed them."""
        item, recorded = self._item, self._recorded
        length = 1 if item.decoding.steered else min(len(item.rows), POSITIONS)
        body = without(item.request, _NOT_SENT)
        request = GenerationRequest(item.endpoint, body)
        served = await self._ask(request, length)
        choice = Choice(served, run_checks({"health": health.check}, Transcript(served), self._policy))
        if self._same_engine or request.portable:
            choice.own |= await self._prompt_results(served)
        if not choice.suspect and self._same_engine and opens_json(item):
            choice.own |= await self._grammar_results(served)
        if choice.suspect or item.decoding.steered:
            return choice
        if ends_by_itself(item):
            choice.own |= await self._end_results(request)
        choice.served = picks = await self._along_recording(served, length)
        rows = {at: recorded.rows[at] for at in range(len(picks.token_ids))}
        await judge_against(RecordedReference(rows, picks, item.decoding, self._policy, choice.judgement))
        return choice

    async def _end_results(self, request: GenerationRequest) -> dict[str, CheckResult]:
        """Does the candidate stop at the end token with which the recorded reply ended?"""
        *before, end = self._recorded.token_ids
        prefix, context = self._recorded.prompt_ids + before, self._engine.identity.context
        if self._policy.action("stop") == "off" or (context and len(prefix) + POSITIONS > context):
            return {}
        reply = await self._ask(GenerationRequest("completions", {"prompt": prefix, "temperature": 0}), 2)
        if reply.token_ids[:-1] != [end]:
            return {}
        whole = await self._ask(request, len(before) + POSITIONS)  # a chat may have end tokens of its own
        if end not in whole.token_ids[:-1]:
            return {}
        why = "the reply goes on past the token with which the recorded one ended"
        return {
            "stop": CheckResult(findings=[Finding.counted("stop", "ignored end tokens", len(before), why)])
        }

    async def _grammar_results(self, served: Served) -> dict[str, CheckResult]:
        """Is the schema applied? Its grammar allows only a bracket, white space or a marker at the start."""
        start = (await self._tokenizer.decode(served.token_ids[: served.certain])).lstrip()
        if self._policy.action("structure") == "off" or not start or start.startswith(("{", "[", "<")):
            return {}
        why = "the reply does not begin as JSON, which its request demands and the recorded one did"
        return {"structure": CheckResult(findings=[Finding.counted("structure", "ignored schemas", 0, why)])}

    async def _prompt_results(self, served: Served) -> dict[str, CheckResult]:
        ours, theirs = served.prompt_ids, self._recorded.prompt_ids
        transcript = Transcript(served, rendered=theirs)
        if ours != theirs:
            texts = await self._tokenizer.decode(ours), await self._tokenizer.decode(theirs)
            transcript = replace(transcript, prompt_texts=texts)
        return run_checks({"prompt": prompt.check}, transcript, self._policy)

    async def _along_recording(self, reply: Served, length: int) -> Served:
        """The candidate's pick and row at up to `length` positions, each given the recorded prefix."""
        recorded, picks, rows = self._recorded, list[int](), []
        for call in range(_MAX_CALLS):
            if call or reply.prompt_ids != recorded.prompt_ids:  # its template may have written today's date
                prefix = recorded.prompt_ids + recorded.token_ids[: len(picks)]
                body = {"prompt": prefix, "temperature": 0}
                reply = await self._ask(GenerationRequest("completions", body), length - len(picks))
            known, left = reply.token_ids[: reply.certain], recorded.token_ids[len(picks) : length]
            shared = shared_positions(known, left)
            picks += known[:shared]
            rows += reply.rows[:shared]
            if len(picks) == length or not shared:
                break
        if not picks:
            raise Unauditable(Reason.TOKENS_UNCERTAIN, "the reply's first token is not known")
        return Served(0, recorded.prompt_ids, picks, rows)

    async def _ask(self, request: GenerationRequest, length: int) -> Served:
        request = GenerationRequest(
            request.endpoint, request.body | {"model": self._model, "max_tokens": length}
        )
        reply = await self._engine.ask(request, self._engine.for_recording(request, OBSERVED_TOP_K))
        return await with_real_ids(reply.choices[0], self._tokenizer)
