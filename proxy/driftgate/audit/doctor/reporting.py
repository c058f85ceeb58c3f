"""Trials of what one server reports: its identity, its token ids, and how many logprobs of what kind."""

from functools import partial

from driftgate.audit.doctor.fixes import either, restart_with
from driftgate.audit.doctor.result import Result, is_temporary
from driftgate.audit.doctor.subject import Subject, alternatives
from driftgate.core.config import printable
from driftgate.core.evidence import STAND_IN, AuditError
from driftgate.engines import Engine
from driftgate.engines.connection import InvalidCall
from driftgate.engines.flare import Flare
from driftgate.engines.logprob_kind import LogprobKind
from driftgate.engines.plain import MAX_TOP_K, Plain
from driftgate.engines.rows import MAX_ALTERNATIVES

_LONGEST_NAME = 200


def identity(engine: Engine) -> Result:
    known = engine.identity
    detail = printable(known.in_full[:_LONGEST_NAME]) + (
        f", context {known.context:,}" if known.context else ""
    )
    measured = {"engine": known.engine, "build": known.build, "models": list(known.models)}
    return Result("identity", engine.connection.role, "ok", detail, measured=measured)


async def generation(subject: Subject) -> Result:
    """Test that the server generates, and choose the route that the later trials use."""
    name = printable((subject.model or "its default model")[:_LONGEST_NAME])
    try:
        try:
            answer = await subject.post(subject.request().body)
        except InvalidCall:
            subject.endpoint = "completions"  # it may have no chat template
            answer = await subject.post(subject.request().body)
        if not answer.get("choices"):
            raise subject.engine.connection.bad_reply("its reply has no choices")
    except AuditError as error:
        return subject.found("generation", "unfit", f"asked for {name}, {error}")
    if subject.endpoint == "chat":
        return subject.found("generation", "ok", f"answers as {name}")
    detail = f"answers completions as {name}, but refuses a chat"
    return subject.found("generation", "gap", detail, restart_with(subject.engine, "template"))


async def largest_top_k(subject: Subject) -> Result:
    """Some servers refuse a list that is too long, and some cut it short, so entries are counted."""
    engine, role = subject.engine, subject.role
    needed = min(subject.top_k, MAX_TOP_K) if isinstance(engine, Plain | Flare) else subject.top_k
    accepted, refused, largest, asked = 0, MAX_ALTERNATIVES + 1, 0, MAX_ALTERNATIVES
    while refused - accepted > 1:
        count = await _listed(subject, asked)
        if count is None:
            refused = asked
        else:
            accepted, largest = asked, max(largest, min(count, asked))
        asked = (accepted + refused) // 2
    subject.top_k = min(needed, largest)
    found = partial(subject.found, "top_k", largest=largest)
    if largest >= needed:
        return found("ok", f"{largest} or more" if largest == MAX_ALTERNATIVES else f"{largest} at most")
    flag = restart_with(engine, "top_k", top_k=needed)
    if not largest and engine.name == "vllm" and await _listed(subject, 0) is None:
        return found(subject.serious, "refuses to give any logprob, as vLLM does when they are NaN")
    if not largest:
        return found(subject.serious, "lists no alternatives", flag)
    detail = f"{largest} at most, and audits ask for {needed}"
    if accepted >= needed:
        return found("gap", detail + ", so kl sees less", flag)
    ours = f"Give driftgate --reference-top-k {largest}." if role == "reference" else None
    return found(subject.serious, detail + ", which it refuses", either(flag, ours))


async def _listed(subject: Subject, top_k: int) -> int | None:
    request = subject.request()
    body = subject.engine.for_recording(request, top_k)
    if "n_probs" not in body:  # ask for `top_k` even if the dialect would cap it
        body |= request.asking_for_logprobs(top_k)
    try:
        return max(map(len, alternatives(await subject.post(body))), default=0)
    except InvalidCall:
        return None


async def logprobs(subject: Subject) -> Result:
    return kind_of_logprobs(subject, await subject.engine.measure_logprob_kind(subject.model))


def kind_of_logprobs(subject: Subject, kind: LogprobKind | None) -> Result:
    if kind is None or kind.assumed:
        return subject.found("logprobs", "unknown", "a trial at two temperatures did not tell")
    found = partial(subject.found, "logprobs", mode=kind.mode, penalised=kind.penalised)
    to_raw = restart_with(subject.engine, "logprobs")
    if kind.mode == "logits":
        return found("unfit", "they are logits, not logprobs", to_raw)
    if kind.penalised and not subject.is_reference:
        detail = "they come after a default penalty, so they cannot be compared"
        return found("gap", detail, restart_with(subject.engine, "penalty"))
    if kind.mode == "raw":
        return found("ok", "raw")
    if subject.is_reference:
        return found("ok", "scaled by temperature, but audits ask it at temperature 0")
    return found(
        "gap", "scaled by temperature: compared only if a request states one, and no penalty", to_raw
    )


async def token_ids(subject: Subject) -> Result:
    """Ask for logprobs as a sampled request would or, on a reference, as an audit would."""
    engine, request = subject.engine, subject.request(4)
    found = partial(subject.found, "token_ids", reply=False, prompt=False, logprobs=False)
    if subject.is_reference and subject.top_k:
        body = engine.for_recording(request, subject.top_k)
    else:
        body = request.body | engine.dialect.observe(request, logprobs=subject.top_k > 0).fields
    try:
        served = (await engine.ask(request, body)).choices[0]
    except AuditError as error:
        if is_temporary(error):
            raise
        fix = None if subject.is_reference else "Give driftgate --evidence text."
        return found(subject.serious, f"neither ids nor logprobs: {error}", fix)
    if served.non_finite:
        return found(subject.serious, "its logprobs are NaN")
    found = partial(found, logprobs=any(served.rows), prompt=bool(served.prompt_ids))
    if served.true_ids is None and any(token >= STAND_IN for token in served.token_ids):
        return found("absent", "tokens are named by their text only")
    return found("ok", "of the prompt and the reply" if served.prompt_ids else "of the reply", reply=True)
