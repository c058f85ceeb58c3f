"""From the trials' results: what can be audited on a pair, and the settings to start from."""

from dataclasses import dataclass

from driftgate.audit.doctor.experts import has_experts
from driftgate.audit.doctor.numbers import ROUNDING_NATS
from driftgate.audit.doctor.result import PAIR, Result
from driftgate.audit.doctor.subject import Subject
from driftgate.core.checks import CHECKS, Fact
from driftgate.core.policy import CHECK_NAMES
from driftgate.core.wire.jsontext import Json
from driftgate.engines import OBSERVED_TOP_K, Prober, Tokenizer


@dataclass(frozen=True, slots=True)
class Advice:
    method: str
    """How the reference screens a reply: `scoring`, `probes` or `regeneration`."""
    checks: list[str]
    left_out: dict[str, str]
    """Why each of the other checks will not apply."""
    policy: str
    why: str
    flags: list[str]


def evidence_level(candidate: Subject, results: list[Result]) -> str:
    """The most that the candidate can be asked for, as a value of `--evidence`."""
    told = _measured(results, "token_ids", "candidate")
    refuses = _measured(results, "top_k", "candidate").get("largest", OBSERVED_TOP_K) == 0
    if told.get("logprobs", not refuses):  # an inconclusive trial leaves the default
        return "logprobs"
    return (
        "ids"
        if told.get("reply") and candidate.engine.dialect.reports_on(candidate.request(), "ids")
        else "text"
    )


def mismatch(candidate: Subject, reference: Subject, results: list[Result]) -> list[Result]:
    """An `unfit` result if the two servers, though each works, have no common way to identify tokens."""
    ours, theirs = candidate.engine, reference.engine
    if evidence_level(candidate, results) == "text":
        stuck = not (isinstance(theirs, Tokenizer) and isinstance(theirs, Prober))
    else:
        named = _measured(results, "token_ids", "candidate").get("reply") is False
        stuck = (
            named
            and isinstance(theirs, Prober)
            and not (isinstance(theirs, Tokenizer) or isinstance(ours, Tokenizer))
        )
    detail = "the candidate gives no token ids, and the reference has no tokeniser to find them"
    fix = "Use vLLM, SGLang or llama.cpp as the reference."
    return [Result("token_ids", PAIR, "unfit", detail, fix)] if stuck else []


async def advise(candidate: Subject, reference: Subject, results: list[Result]) -> Advice:
    ours, theirs = candidate.engine, reference.engine
    level, told = evidence_level(candidate, results), _measured(results, "token_ids", "candidate")
    penalised = _measured(results, "logprobs", "candidate").get("penalised")
    numbers = "the candidate's logprobs follow a penalty" if penalised else None
    numbers = numbers if level == "logprobs" else "the candidate gives no logprobs"
    steered = theirs.steers_unboundedly or (ours.identity.steers and ours.name != theirs.name)
    greedy = ours.dialect.decoding(candidate.request()).greedy and not (penalised or steered)
    prompts = told.get("prompt", isinstance(ours, Prober)) and level != "text" and isinstance(theirs, Prober)
    odd_sampler = not ours.dialect.quirks.samples_as_asked
    missing = {
        Fact.GREEDY: None if greedy else "a server's own settings keep it from decoding greedily",
        Fact.LOGPROBS: numbers,
        Fact.PROMPT: None
        if prompts
        else "only lengths are compared, unless both servers show their prompt's ids",
        Fact.SAMPLER: "its sampler may not follow a request's settings" if odd_sampler else None,
        Fact.TOKENS: "the candidate gives no token ids" if level == "text" else None,
        Fact.DECODED: None if isinstance(theirs, Tokenizer) else "the reference has no tokeniser",
    }
    obstacles = {
        name: next((why for fact, why in missing.items() if why and fact in CHECKS[name].needs), None)
        for name in CHECK_NAMES
        if not CHECKS[name].for_recordings
    }
    if has_experts(candidate, reference):
        policy, why = "moe", "the model's name is that of a mixture of experts, whose routing can flip"
    elif numbers:
        policy, why = "near-tie", "only tokens can be judged"
    elif _repeats_exactly(results):
        policy, why = "default", "the two matched to rounding here, so the stricter exact may hold too"
    else:
        policy, why = "default", "it allows for rounding; driftgate calibrate fits limits to your own pair"
    flags = ["--policy", policy, *["--evidence", level] * (level != "logprobs")]
    flags += ["--probe", "top-k"] * any(_forbids_chosen_ids(each) for each in results)
    scores = await reference.can_score()
    return Advice(
        method="scoring" if scores else "probes" if isinstance(theirs, Prober) else "regeneration",
        checks=[name for name, obstacle in obstacles.items() if not obstacle],
        left_out={name: obstacle for name, obstacle in obstacles.items() if obstacle},
        policy=policy,
        why=why,
        flags=flags,
    )


def _forbids_chosen_ids(result: Result) -> bool:
    return result.trial == "chosen_ids" and bool(result.measured.get("spared"))


def _repeats_exactly(results: list[Result]) -> bool:
    repeating = [each for each in results if each.trial == "determinism" and each.status == "ok"]
    return len(repeating) == 2 and _measured(results, "closeness", PAIR).get("mean", 1) <= ROUNDING_NATS


def _measured(results: list[Result], trial: str, server: str) -> Json:
    return next((each.measured for each in results if (each.trial, each.server) == (trial, server)), {})
