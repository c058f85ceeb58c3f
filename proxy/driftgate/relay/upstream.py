"""The one path to the server that answers clients. Each setting here undoes a default of aiohttp's client."""

import io
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from driftgate.config import tls_context
from driftgate.relay.headers import MAX_HEADER_BYTES, end_to_end
from driftgate.settings import ServeSettings

BEGUN = web.RequestKey("begun", float)
"""When the request had been read, moved on by the time spent waiting for the server."""

_CONNECT_SECONDS = 10
_STREAMS = re.compile(rb'"stream"\s*:\s*true')


class UpstreamError(Exception):
    """The server did not answer, or stopped midway."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


@dataclass(slots=True)
class Answer:
    """A reply on its way to the client. Its body has not been read yet."""

    status: int
    reason: str | None
    headers: CIMultiDict[str]
    body: AsyncIterator[bytes]

    @property
    def streamed(self) -> bool:
        return self.headers.get("Content-Type", "").lower().startswith("text/event-stream")


class Upstream:
    def __init__(self, root: str, settings: ServeSettings) -> None:
        silence_seconds, keepalive_seconds = settings.candidate_timeout, settings.candidate_keepalive
        tls = tls_context(settings.ca_file)
        self._root = root
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive_seconds, ssl=tls)
            if keepalive_seconds
            else aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls),
            timeout=aiohttp.ClientTimeout(
                total=None, sock_connect=_CONNECT_SECONDS, sock_read=silence_seconds
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            middlewares=(_send_once,),
        )

    def url(self, request: web.BaseRequest) -> URL:
        """The request's target, exactly as the client quoted it, on this server and no other."""
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        return URL(f"{self._root}/{target.removeprefix('/')}", encoded=True)

    @asynccontextmanager
    async def send(
        self, request: web.BaseRequest, body: bytes, *, decoded: bool = False
    ) -> AsyncIterator[Answer]:
        """Leaving the block closes a connection whose reply is unfinished, which stops the generation."""
        headers = end_to_end(request.headers, "host", "content-length", "expect")
        if decoded and "Accept-Encoding" in headers:
            headers["Accept-Encoding"] = "identity"
        if _STREAMS.search(body):
            # llama.cpp hangs up after a stream without saying that it will, so the connection is not kept.
            headers["Connection"] = "close"
        sent = time.monotonic()
        with reaching():
            reply = await self.session.request(
                request.method,
                self.url(request),
                headers=headers,
                data=io.BytesIO(body) if body else None,
                allow_redirects=False,
                auto_decompress=decoded,
            )
        request[BEGUN] += time.monotonic() - sent
        try:
            yield Answer(reply.status, reply.reason, self._reply_headers(reply, decoded), _chunks(reply))
        finally:
            reply.close()

    def _reply_headers(self, reply: aiohttp.ClientResponse, decoded: bool) -> CIMultiDict[str]:
        inflated = decoded and reply.headers.get("Content-Encoding", "").lower() in (
            "gzip",
            "deflate",
            "br",
            "zstd",
        )
        headers = end_to_end(reply.headers, *(("content-encoding", "content-length") if inflated else ()))
        if headers.get("Location", "").startswith(self._root + "/"):
            # The server built it from our Host header. The client may not be able to reach that address.
            headers["Location"] = "/" + headers["Location"].removeprefix(self._root).lstrip("/")
        return headers


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise UpstreamError(
            504, "upstream_timeout", "The model server stayed silent for too long."
        ) from error
    except aiohttp.ClientError as error:
        raise UpstreamError(502, "upstream_failed", "The connection to the model server failed.") from error


async def _chunks(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    with reaching():
        async for chunk in reply.content.iter_any():
            yield chunk


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would repeat a GET, PUT or DELETE after these, though the server may have acted on it."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError from error
