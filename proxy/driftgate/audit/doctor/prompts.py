"""Trials of whether the two servers tokenise and template alike. No call generates more than one token."""

from dataclasses import dataclass

from driftgate.audit.doctor.fixes import restart_with
from driftgate.audit.doctor.result import PAIR, Result
from driftgate.audit.doctor.subject import Subject
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.result import first_difference, shared_positions
from driftgate.core.wire.reply import usage
from driftgate.engines import Prober, Tokenizer
from driftgate.engines.base import fresh_salt

_TEXT = (
    "Tokenizers don't agree on 1234567.89, CamelCase_names(x),\n\n    indented\tcode, "
    "naïve café, Привет, 世界 or 🙂."
)
_CHATS = (
    (("user", "Hello."),),
    (("system", "Be brief."), ("user", "Hello."), ("assistant", "Hi."), ("user", "Name a bird.")),
)
_SAME_MODEL = "Serve the same model on both, or name the right pair with --model and --model-map."


@dataclass(frozen=True, slots=True)
class _Tokens:
    count: int
    ids: list[int] | None = None
    """None if the server only counts them."""


async def tokenizer(candidate: Subject, reference: Subject) -> Result:
    if isinstance(candidate.engine, Tokenizer) and isinstance(reference.engine, Tokenizer):
        ours, theirs = [await _tokenized(each) for each in (candidate, reference)]
    else:
        ours, theirs = [await _within_a_chat(each) for each in (candidate, reference)]
    if difference := _difference(ours, theirs):
        return Result("tokenizer", PAIR, "unfit", f"on a test text, {difference}", _SAME_MODEL)
    if ours.ids is None or theirs.ids is None:
        detail = f"both count {ours.count} tokens in a test text, but the ids cannot be compared"
        return Result("tokenizer", PAIR, "unknown", detail)
    return Result("tokenizer", PAIR, "ok", f"the same {ours.count} ids for a test text")


async def template(candidate: Subject, reference: Subject) -> Result:
    """A wrong chat template does not rule a pair out, since audits will report it."""
    seen = True
    for turns in _CHATS:
        ours, theirs = [await _prompt(each, turns) for each in (candidate, reference)]
        seen = ours.ids is not None and theirs.ids is not None
        if difference := _difference(ours, theirs):
            detail = f"on a {len(turns)}-message chat, {difference}. Such chats will fail the prompt check"
            # The reference is the trusted one, so it is never told to match the candidate.
            fix = restart_with(candidate.engine, "template") or "Give the candidate the model's own template."
            return Result("template", PAIR, "gap", detail, fix)
    if seen:
        return Result("template", PAIR, "ok", f"the same prompt ids for {len(_CHATS)} chats")
    detail = f"both count the same tokens in {len(_CHATS)} chats, but the ids cannot be compared"
    return Result("template", PAIR, "unknown", detail)


def _difference(ours: _Tokens, theirs: _Tokens) -> str | None:
    if ours.count != theirs.count:
        return f"the candidate makes {ours.count} tokens and the reference {theirs.count}"
    if ours.ids is None or theirs.ids is None or ours.ids == theirs.ids:
        return None
    return f"the ids differ from position {first_difference(ours.ids, theirs.ids)}"


async def _tokenized(subject: Subject) -> _Tokens:
    assert isinstance(subject.engine, Tokenizer)
    ids = await subject.engine.tokenize(subject.model, _TEXT)
    return _Tokens(len(ids), ids)


async def _within_a_chat(subject: Subject) -> _Tokens:
    """How many tokens the text adds to a prompt. Taking the difference leaves the template out."""
    without, within = [
        await _prompt(subject, (("user", f"It begins here.{text} It ends here."),))
        for text in ("", " " + _TEXT)
    ]
    count = within.count - without.count
    if count <= 0:
        raise subject.engine.connection.bad_reply(
            "its count of a prompt's tokens does not grow with the text"
        )
    if within.ids is None or without.ids is None:
        return _Tokens(count)
    start = shared_positions(within.ids, without.ids) - 1
    return _Tokens(count, within.ids[start : start + count])


async def _prompt(subject: Subject, turns: tuple[tuple[str, str], ...]) -> _Tokens:
    engine = subject.engine
    body = {"model": subject.model, "messages": [{"role": role, "content": text} for role, text in turns]}
    if isinstance(engine, Prober):
        ids = await engine.render(subject.model, GenerationRequest("chat", body), fresh_salt())
        return _Tokens(len(ids), ids)
    with engine.connection.reading("a chat"):
        counts = usage([await subject.post(body | {"max_tokens": 1})])
    if not counts or not counts[0]:
        raise engine.connection.lacks("a count of the prompt's tokens")
    return _Tokens(counts[0])
