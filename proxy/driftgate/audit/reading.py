"""Reading what a client was sent, before anything is asked of the reference."""

from dataclasses import dataclass, replace

from driftgate.audit.sample import Sample
from driftgate.core.apis import APIS
from driftgate.core.apis.asked import asked
from driftgate.core.apis.history import History
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import AuditError, Delivered, Reason, Unauditable
from driftgate.core.evidence.record import identifier
from driftgate.core.wire.jsontext import LARGE_BYTES, Json, parse_object
from driftgate.core.wire.reply import delivered, error_status, failure, parts_by_choice, usage
from driftgate.engines.tasks import run_in_thread

_TOKENS_WITHOUT_TEXT = 8
"""Tokens that an honest choice may spend on markers, parts of a character and its end token."""
_MAY_EXPLAIN_NO_TEXT = ("stop", "stop_sequences", "logit_bias", "ignore_eos", "min_tokens", "audio", "echo")
_TEXT_KEYS = ("role", "content", "reasoning", "reasoning_content")
_RESHAPE_THE_REPLY = ("background", "response_fields")


@dataclass(frozen=True, slots=True)
class ReadReply:
    request: GenerationRequest
    chunks: list[Json]
    """The reply in the shape of a chat or a completion."""
    delivered: dict[int, Delivered]
    long: bool
    """Whether the reply is so large that CPU work on it should run in a thread."""
    whole: bool = True
    """False if the client left first. The text may then lag behind the tokens."""
    continued: bool = False
    """The request has a `previous_response_id`, and `request` includes the turns remembered for that id."""


async def read_reply(sample: Sample, history: History) -> ReadReply:
    """Parse the reply. A failure that is evident from the reply is raised even if it cannot be judged."""
    assert sample.engine is not None
    http, connection = sample.http, sample.engine.connection
    if http.status != 200:
        raise failure(http.status)
    long = sum(map(len, sample.payloads)) > 2 * LARGE_BYTES
    payloads = sample.payloads if http.streamed else [b"".join(sample.payloads)]
    sample.payloads = []
    parsed = await run_in_thread(
        long, lambda: [each for each in map(parse_object, payloads) if each is not None]
    )
    sample.engine.note_build(parsed)
    sample.record.reply_id = _own_id(parsed)
    body = parse_object(sample.request) or {}
    if http.unjudgeable and (sample.api is None or any(map(body.get, _RESHAPE_THE_REPLY))):
        status = next(filter(None, map(error_status, parsed)), None)
        raise failure(status) if status else http.stall or Unauditable(*http.unjudgeable)
    assert sample.api is not None
    api, whole = sample.api, True
    with connection.reading("the request"):
        try:
            if len(parsed) != len(payloads):
                raise connection.bad_reply("its reply is not JSON")
            chunks, seen = await run_in_thread(long, _read, api, parsed)
        except AuditError as error:
            if not http.client_left or error.reason == Reason.CANDIDATE_ERROR:
                raise
            judgeable = http.streamed and not (http.stall or http.unjudgeable)
            if not (judgeable and (ended := APIS[api].ended(parsed))):
                raise http.why_unfinished from None
            (chunks, seen), whole = await run_in_thread(long, _read, api, ended), False
        if whole and (http.unjudgeable or sample.record.evidence == "text"):
            _require_text(body, parsed, chunks, seen)
    if type(stream := APIS[api].streams(body)) is bool and sample.request and stream != http.streamed:
        raise AuditError(
            Reason.CANDIDATE_BAD_REPLY,
            f"the reply {'is not' if stream else 'is'} streamed, unlike its request",
        )
    if http.unjudgeable:
        raise Unauditable(*http.unjudgeable)
    spelled_out = history.spelled_out(body) if api == "responses" else body
    request = GenerationRequest.of(api, spelled_out, sample.engine.dialect.quirks.translation)
    request = (await sample.engine.as_understood(request)).for_any_engine
    if request.translated_from and sample.record.evidence == "text":
        seen = _with_limit_reached(seen, request, chunks)
    if api == "responses" and whole:
        history.note(body, chunks[0]["response"])
    if (
        not http.client_left
        and api == request.endpoint
        and type(n := request.body.get("n")) is int
        and len(seen) < n
    ):
        raise AuditError(Reason.CANDIDATE_BAD_REPLY, f"the request is for {n} choices, and got {len(seen)}")
    return ReadReply(request, chunks, seen, long, whole, continued=spelled_out is not body)


def _own_id(payloads: list[Json]) -> str | None:
    """The id that the server gave the reply. A Responses or Messages stream nests it in its first event."""
    holders = (holder for each in payloads for holder in (each, each.get("response"), each.get("message")))
    return next(
        filter(None, (identifier(each.get("id")) for each in holders if isinstance(each, dict))), None
    )


def _read(api: str, payloads: list[Json]) -> tuple[list[Json], dict[int, Delivered]]:
    chunks = APIS[api].as_chunks(payloads)
    return chunks, delivered(parts_by_choice(chunks))


def _with_limit_reached(
    seen: dict[int, Delivered], request: GenerationRequest, chunks: list[Json]
) -> dict[int, Delivered]:
    """llama.cpp calls a Responses reply completed even if its limit cut it, so go by the count of tokens."""
    limit, counts = asked(request).max_tokens, usage(chunks)
    if not (limit and counts and counts[1] >= limit):
        return seen
    return {index: replace(each, finish_reason="length") for index, each in seen.items()}


def _require_text(body: Json, payloads: list[Json], chunks: list[Json], seen: dict[int, Delivered]) -> None:
    """Raise if the usage counts many tokens but the client got no text. For replies without token ids."""
    _, generated = usage(chunks) or (0, 0)
    if generated <= _TOKENS_WITHOUT_TEXT * len(seen) or any(each.text for each in seen.values()):
        return
    if any(map(body.get, _MAY_EXPLAIN_NO_TEXT)) or any(map(_has_other_output, payloads)):
        return
    details = chunks[-1]["usage"].get("completion_tokens_details") or {}
    may_be_unfinished = (
        body.get("tools") or body.get("include_reasoning") is False or details.get("reasoning_tokens")
    )
    if not (may_be_unfinished and any(each.finish_reason == "length" for each in seen.values())):
        raise AuditError(
            Reason.CANDIDATE_SWALLOWED, f"{generated:,} tokens were generated, and the client got none"
        )


def _has_other_output(payload: Json) -> bool:
    """Whether there is output that `Delivered` omits, such as a refusal or encrypted reasoning."""
    turns = [each.get("delta") or each.get("message") or {} for each in payload.get("choices") or ()]
    items = [*((payload.get("response") or payload).get("output") or ()), *(payload.get("content") or ())]
    items += [part for item in items if item.get("type") == "message" for part in item.get("content") or ()]
    kinds = {item.get("type") for item in [*items, payload.get("content_block") or {}]}
    return any(value for turn in turns for name, value in turn.items() if name not in _TEXT_KEYS) or not (
        kinds <= {None, "message", "text", "output_text"}
    )
