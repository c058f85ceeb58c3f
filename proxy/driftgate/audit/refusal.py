"""Judges a request that the candidate refused. It was a bad request only if the reference refuses it too."""

import asyncio
import gzip

from driftgate.audit.calls.session import ReferenceServer, model_there
from driftgate.audit.sample import Sample
from driftgate.core.apis import APIS, PATHS
from driftgate.core.apis.asked import asked
from driftgate.core.apis.history import PREVIOUS
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import AuditError, Neutral, Reason, Unauditable
from driftgate.core.wire.jsontext import Json, dump, parse_object
from driftgate.core.wire.reply import FirstEvent
from driftgate.core.wire.resending import links_to_media, without_routing
from driftgate.engines.call_size import SHORT_TOKENS, CallSize, tokens_in
from driftgate.engines.connection import Connection
from driftgate.settings import ReplaySettings

_NO_ANSWER = (401, 403, 408, 429)
"""Statuses from the reference that do not show whether the request was valid."""
_NO_ROUTE = (404, 405)
_UNSAFE_TO_RESEND = ("prompt_logprobs", "logprob_token_ids")
MAX_WAIT_SECONDS = 10
"""How long the reference gets to accept or refuse the request. A long prompt gets proportionally more.

A refusal comes quickly. After this long, driftgate hangs up, which stops any generation.
"""


async def settle_refusal(sample: Sample, status: int, reference: ReferenceServer) -> Unauditable | AuditError:
    """How the audit ends, given that the candidate answered `status` in place of a reply."""
    refused = f"the candidate answered {status}"
    unjudgeable, body = sample.http.unjudgeable, parse_object(sample.request) or {}
    # The reference has none of the candidate's state, and must not run a client's server-side tools.
    unsafe = unjudgeable and unjudgeable[0] not in (
        Reason.MULTIMODAL,
        Reason.CLIENT_ERROR,
        Reason.FIELDS_REFUSED,
    )
    if (
        unsafe
        or body.get(PREVIOUS)
        or links_to_media(body)
        or any(body.get(name) is not None for name in _UNSAFE_TO_RESEND)
    ):
        return Unauditable(
            Reason.REFUSAL_UNCHECKED, f"{refused} to a request that the reference cannot be sent"
        )
    try:
        theirs = await _status_on_reference(sample, without_routing(body), reference)
    except (AuditError, Unauditable) as why:
        return Unauditable(Reason.REFUSAL_UNCHECKED, f"{refused}, and {why}")
    if theirs == 200:
        return AuditError(Reason.CANDIDATE_REJECTED, f"{refused} to a request that the reference accepts")
    if theirs >= 500 or theirs in _NO_ANSWER or (theirs in _NO_ROUTE and theirs != status):
        return Unauditable(Reason.REFUSAL_UNCHECKED, f"{refused}, and the reference {theirs}")
    # A logged request may have been valid at its gateway, which had other routes or model names.
    if theirs in _NO_ROUTE and isinstance(reference.settings, ReplaySettings):
        detail = f"both servers answered {theirs}, so they lack the logged route or model. See --model"
        return Unauditable(Reason.REFUSAL_UNCHECKED, detail)
    return Neutral(Reason.CLIENT_ERROR, f"{refused}, and the reference {theirs}")


async def _status_on_reference(sample: Sample, body: Json, reference: ReferenceServer) -> int:
    """Send the request unchanged, since a shorter or unstreamed one might be valid where this one is not."""
    assert sample.engine is not None
    engine, listed = await reference.server.require(), sample.engine.identity.models
    if model := GenerationRequest("chat", body).model:
        served = sample.engine.dialect.served_model(model)
        if served in listed or served in reference.settings.model_map:
            body["model"] = model_there(served, listed, engine.identity.models, reference.settings.model_map)
    if body.get("store") is True:
        body["store"] = False
    path = sample.http.path
    if sample.api:
        body |= APIS[sample.api].unstored
        if APIS[sample.api].only_on not in (None, engine.name):
            request = GenerationRequest.of(sample.api, body)
            path, body = PATHS[request.endpoint], request.body
    size = CallSize(tokens_in(sample.request), 0)
    answered = await reference.meter(sample.record.cost)({}, size)
    seconds = size.seconds_allowed(MAX_WAIT_SECONDS)
    try:
        async with asyncio.timeout(seconds):
            status = await _status(engine.connection, path, sample.http.headers, dump(body))
    except TimeoutError:
        status = None
    if status not in (200, None):
        answered(None)
    elif not sample.record.traits.streamed:
        written = min(asked(GenerationRequest("chat", body)).max_tokens or SHORT_TOKENS, SHORT_TOKENS)
        reference.throttle.correct(written)
        sample.record.cost.tokens += written
    if status is None:
        raise AuditError(
            Reason.REFERENCE_TIMEOUT, f"the reference neither refused nor answered in {seconds:g} s"
        )
    return status


async def _status(connection: Connection, path: str, headers: dict[str, str], body: bytes) -> int:
    """The reference's status. A stream is closed at its first event, which stops the generation."""
    if headers.get("content-encoding", "identity").lower() != "identity":
        body = gzip.compress(body, compresslevel=1)
    fields = [(name.encode(), value.encode(errors="surrogateescape")) for name, value in headers.items()]
    with connection.reaching(path):
        async with asyncio.timeout(connection.timeout), connection.request(path, body, fields) as reply:
            return await FirstEvent.status_of(reply.status, reply.content_type, reply.chunks())
