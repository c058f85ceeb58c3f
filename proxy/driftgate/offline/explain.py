"""One audit, token by token, and how to reproduce what it found."""

import json
import shlex
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace

from driftgate.audit.calls.session import model_there
from driftgate.core.checks.kl import bucketed_kl
from driftgate.core.config import ConfigError
from driftgate.core.evidence import (
    STAND_IN,
    AuditError,
    Binding,
    Reason,
    Record,
    Row,
    Unauditable,
    likeliest,
)
from driftgate.core.evidence.binding import same_build
from driftgate.engines import ENGINES, ModelTokenizer, Prober, Server
from driftgate.runs.ledger import LedgerError, search
from driftgate.runs.ledger.history import open_existing
from driftgate.runs.report.audits import SHOWN_ALTERNATIVES, parse_row, tokens_to_compare
from driftgate.runs.report.delivery import DELIVERY_CHECKS, Delivery, delivery_of
from driftgate.settings import ExplainSettings

_VANISHED = 0.1
"""The share of a difference that may be left on a cold cache, for it to count as gone."""


@dataclass(slots=True)
class Explanation:
    record: Record
    binding: Binding
    token_ids: list[int] = field(default_factory=list)
    candidate: list[Row] = field(default_factory=list)
    reference: dict[int, Row] = field(default_factory=dict)
    worst: int | None = None
    """The position at which the two distributions are furthest apart."""
    names: dict[int, str] = field(default_factory=dict)
    """Each token's text, if a server could be asked."""
    commands: dict[str, str] = field(default_factory=dict)
    """By role, a `curl` command that asks that server for the worst position, if its engine has one."""
    cold: Row | None = None
    conclusion: str | None = None
    delivery: Delivery | None = None
    """Set only if the delivered text, reasoning or tool calls had a finding, or could not be verified."""


async def explain(settings: ExplainSettings, audit_id: str, reprobe: bool) -> Explanation:
    explanation = Explanation(*_find(settings.ledger, audit_id))
    record, binding = explanation.record, explanation.binding
    if not record.content or not record.content["choices"]:
        if reprobe:
            raise ConfigError("--reprobe needs the audit's tokens, which only --keep-content stores")
        return explanation
    wanted = record.findings[0].choice if record.findings else None
    kept = next(
        (each for each in record.content["choices"] if each["index"] == wanted), record.content["choices"][0]
    )
    if (
        any(each.check in DELIVERY_CHECKS for each in record.findings)
        or record.reason == Reason.DELIVERY_UNKNOWN
    ):
        explanation.delivery = delivery_of(kept)
    explanation.token_ids = kept["token_ids"]
    explanation.candidate = [parse_row(row) for row in kept["rows"]]
    explanation.reference = {int(at): parse_row(row) for at, row in kept["reference_rows"].items()}
    explanation.worst = at = max(
        explanation.reference, key=lambda each: _distance(explanation, each), default=None
    )
    prefix, model = kept["prompt_ids"] + kept["token_ids"][: at or 0], record.content["model"]
    exact = bool(kept["prompt_ids"]) and max(prefix) < STAND_IN
    if reprobe and not exact:
        raise ConfigError("--reprobe needs token ids, and neither server told those of this audit")

    async with AsyncExitStack() as stack:
        candidate = settings.connect("candidate", settings.reference_timeout, binding.candidate_url)
        reference = settings.connect("reference", settings.reference_timeout, binding.reference_at)
        for server in (candidate, reference):
            stack.push_async_callback(server.close)
            await server.identify(2)
        there = settings.model_map.get(model, model)
        if reference.engine:
            with suppress(Unauditable):
                listed = reference.engine.identity.models
                there = model_there(model, (model,), listed, settings.model_map)
        explanation.names = {int(token): name for token, name in kept.get("names", {}).items()}
        for engine, name in ((reference.engine, there), (candidate.engine, model)):
            if engine and (names := await _names(engine.tokenizer(name), explanation)):
                explanation.names = names
                break
        if at is None:
            return explanation
        for role, identity, url, name in (
            ("candidate", binding.candidate, binding.candidate_url, model),
            ("reference", binding.reference, binding.reference_at, there),
        ):
            kind = ENGINES.get((identity or "").partition(" ")[0])
            if kind and issubclass(kind, Prober) and exact:
                path, body = kind.reproduction(name, prefix, SHOWN_ALTERNATIVES)
                data = json.dumps(body, separators=(",", ":"))
                explanation.commands[role] = shlex.join(
                    ["curl", "-s", url + path, "-H", "Content-Type: application/json", "-d", data]
                )
        if reprobe:
            await _reprobe(explanation, candidate, model, prefix, at)
    return explanation


def _find(location: str, any_id: str) -> tuple[Record, Binding]:
    with open_existing(location) as ledger:
        found = search.by_audit_id(ledger, any_id)
        if len(found) != 1 or len(any_id) < search.TELLING_CHARACTERS:
            try:
                search.catch_up(ledger)
                found = search.by_any_id(ledger, any_id) or found
            except LedgerError:  # a read-only ledger may have no index, and audits' own ids need none
                if not found:
                    raise
    if not found:
        raise ConfigError(f"{ledger.name} has no audit whose id starts with {any_id!r}. {search.NOT_FOUND}")
    if len(found) > 1:
        latest = ", ".join(each.record.id[:12] for each in found[:5])
        raise ConfigError(
            f"{ledger.name} has several audits whose ids start with {any_id!r}, such as {latest}"
        )
    record, binding = found[0].record, found[0].run.binding
    if record.urls:
        binding = replace(binding, candidate_url=record.urls[0], reference_url=record.urls[1])
    return record, binding


def _distance(explanation: Explanation, at: int) -> float:
    reference, candidate = explanation.reference[at], explanation.candidate[at]
    if candidate:
        return bucketed_kl(reference, candidate)[0]
    return max(reference.values()) - reference.get(explanation.token_ids[at], min(reference.values()))


async def _names(tokenizer: ModelTokenizer | None, explanation: Explanation) -> dict[int, str]:
    tokens = {*explanation.token_ids, *map(likeliest, explanation.reference.values())}
    if (at := explanation.worst) is not None:
        tokens.update(
            tokens_to_compare(explanation.reference[at], explanation.candidate[at], explanation.token_ids[at])
        )
    try:
        return {token: await tokenizer.piece(token) for token in tokens} if tokenizer else {}
    except AuditError:
        return {}


async def _reprobe(
    explanation: Explanation, candidate: Server, model: str, prefix: list[int], at: int
) -> None:
    try:
        engine = await candidate.require()
        audited = explanation.binding.candidate
        if not (audited and same_build(engine.identity.in_full, audited)):
            raise ConfigError("--reprobe: the candidate is no longer the build that was audited")
        if not isinstance(engine, Prober):
            raise engine.connection.lacks("prompts of token ids")
        # The candidate may be serving clients, so do not probe it in a way that would disturb them.
        async with engine.probing(model, SHOWN_ALTERNATIVES, exclusive=False) as probe:
            explanation.cold = await probe(prefix, explanation.token_ids[at], [])
    except AuditError as error:
        raise ConfigError(f"--reprobe: {error.detail}") from error
    reference, served = explanation.reference[at], explanation.candidate[at]
    now = bucketed_kl(reference, explanation.cold)[0]
    if not served:
        explanation.conclusion = (
            f"On a cold cache, KL from the reference is {now:.3g}. No served logprobs were kept to compare."
        )
        return
    before = bucketed_kl(reference, served)[0]
    meaning = (
        "The difference vanished, which points to the cache, batching or decode state, and not to the "
        "weights."
        if now <= _VANISHED * before
        else "The difference remains, which points to the weights, a kernel or the configuration."
    )
    explanation.conclusion = (
        f"KL from the reference was {before:.3g} as served, and is {now:.3g} on a cold cache. {meaning}"
    )
