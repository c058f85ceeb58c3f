"""Reading what a client was sent, before anything is asked of the reference."""

from dataclasses import dataclass

from driftgate.aside import aside
from driftgate.audit.sample import Sample
from driftgate.evidence import Delivered
from driftgate.wire.jsontext import LARGE_BYTES, Json, parse_object
from driftgate.wire.reply import delivered, parts_by_choice
from driftgate.wire.request import GenerationRequest


@dataclass(frozen=True, slots=True)
class ReadReply:
    request: GenerationRequest
    chunks: list[Json]
    """The reply in the shape of a chat or a completion."""
    delivered: dict[int, Delivered]
    long: bool
    """Whether work on it takes so long that it belongs in a thread."""
    whole: bool = True
    """False if the client left first. The text may then lag behind the tokens."""


async def read_reply(sample: Sample) -> ReadReply:
    assert sample.engine is not None
    payloads, connection = sample.payloads, sample.engine.connection
    request = GenerationRequest.parse(sample.api, sample.request)
    long = sum(map(len, payloads)) > 2 * LARGE_BYTES
    parsed = await aside(long, lambda: [each for each in map(parse_object, payloads) if each is not None])
    if len(parsed) != len(payloads):
        raise connection.bad_reply("its reply is not JSON")
    with connection.reading("the request"):
        chunks = request.as_chunks(parsed)
        return ReadReply(request, chunks, await aside(long, lambda: delivered(parts_by_choice(chunks))), long)
