"""Writing to the client."""

from contextlib import suppress

from aiohttp import web

from driftgate.relay.upstream import Answer, UpstreamError
from driftgate.wire.reply import error_body
from driftgate.wire.sse import data_event

_EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")


class Relayed(web.StreamResponse):
    typed = True
    """Whether the server named a content type. If not, the one that aiohttp makes up is taken off again."""


async def deliver(request: web.BaseRequest, answer: Answer) -> web.StreamResponse:
    """Pass each chunk on as it comes. A slow client slows the reading, so nothing piles up here."""
    response = Relayed(status=answer.status, reason=answer.reason, headers=answer.headers)
    response.typed = "Content-Type" in answer.headers
    if answer.streamed:
        response.headers.setdefault("X-Accel-Buffering", "no")
    tail = b"\n\n"
    with suppress(ConnectionError):  # the client left
        await response.prepare(request)
        try:
            async for chunk in answer.body:
                await response.write(chunk)
                tail = (tail + chunk[-4:])[-4:]
        except UpstreamError as error:
            if answer.streamed and tail.endswith(_EVENT_ENDS) and "Content-Encoding" not in answer.headers:
                await response.write(data_event(error_body(error.code, str(error))))
            # Hanging up before the last chunk is how HTTP says that a body is incomplete.
            if request.transport:
                request.transport.close()
        else:
            await response.write_eof()
    return response


def refusal(status: int, code: str, message: str, headers: dict[str, str] | None = None) -> web.Response:
    """driftgate's own answer, in the shape that OpenAI clients raise as an error."""
    return web.Response(
        status=status, body=error_body(code, message), content_type="application/json", headers=headers
    )
