"""driftgate's own JSON calls to one server. They share no connection and no API key with any client."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from driftgate.core.apis import PATHS
from driftgate.core.evidence import AuditError, Reason
from driftgate.core.evidence.reasons import Role
from driftgate.core.wire.jsontext import LARGE_BYTES, Json, dump_quickly, parse_object
from driftgate.core.wire.reply import REFUSALS
from driftgate.core.wire.sse import EventSplitter
from driftgate.engines.call_size import CallSize
from driftgate.engines.http.connection import UpstreamError
from driftgate.engines.http.headers import Fields
from driftgate.engines.http.upstream import Answer, Upstream
from driftgate.engines.silence import Silence
from driftgate.engines.tasks import run_in_thread

JSON: Fields = [(b"Content-Type", b"application/json")]

SMALL_REPLY_BYTES = 2 << 20
BYTES_PER_LOGPROB = 256

_LOGPROBS_PER_EVENT = 32
"""The size allowed for one token's stream event, in units of `BYTES_PER_LOGPROB`."""

_KEEPALIVE_SECONDS = 1
"""Engines drop idle connections after 5 s, and reusing one just then would fail the call."""

_RUN_THE_MODEL = {*PATHS.values(), "/completion", "/generate", "/v1/score", "/inference/v1/generate"}

_Answered = Callable[[Json | None], None]
_Meter = Callable[[Json, CallSize], Awaitable[_Answered]]
_METERED: ContextVar[tuple["Connection", _Meter] | None] = ContextVar("metered", default=None)

_HINTS = {
    401: " Check --{role}-key.",
    403: " Check --{role}-key.",
    404: " Check the URL, --{role}-engine and the model's name.",
    400: " Check that both serve the same model, and --reference-top-k against the server's limit.",
}


class CallRefused(AuditError):
    """The server's status was not 200. Its error message may quote a prompt, so it is not kept."""

    def __init__(self, role: Role, path: str, status: int) -> None:
        hint = "" if (role, status) == ("server", 400) else _HINTS.get(status, "").format(role=role)
        super().__init__(Reason.of_call(role, "refused"), f"the {role} answered {status} to {path}.{hint}")
        self.status = status


class InvalidCall(CallRefused):
    """The server answered 400 or 422: it rejects this kind of request, so a retry would not help."""


class Connection:
    def __init__(self, role: Role, url: str, key: str | None, timeout: float, tls: ssl.SSLContext) -> None:
        self.role = role
        self.url = url
        self.timeout = timeout
        self._silence = Silence(timeout)
        self._pool = Upstream(url, tls, _KEEPALIVE_SECONDS)
        self._fields = [(b"User-Agent", b"driftgate"), (b"Accept", b"*/*"), (b"Accept-Encoding", b"gzip")]
        if key:
            self._fields.append((b"Authorization", f"Bearer {key}".encode()))

    def close(self) -> None:
        self._pool.close()

    @property
    def silent_seconds(self) -> float:
        return self._silence.seconds

    def meter_with(self, meter: _Meter) -> None:
        """From now on, `meter` sees each call that runs the model and is made by the current asyncio task."""
        _METERED.set((self, meter))

    async def call(self, path: str, body: Json | None = None, logprobs: int = 0) -> Json:
        """GET `path`, or POST `body` to it. A reply far larger than the `logprobs` asked for is refused."""
        whole, answered = await self._call(path, body, logprobs)
        answer = await run_in_thread(len(whole) > LARGE_BYTES, parse_object, whole)
        if answer is None:
            raise self.bad_reply(f"its reply to {path} is not a JSON object")
        answered(answer)
        return answer

    async def call_streamed(self, path: str, body: Json, tokens: int) -> list[Json]:
        """The events of a generation of up to `tokens`, or its one reply if `body` asks for no stream."""
        if not body.get("stream"):
            return [await self.call(path, body, tokens * _LOGPROBS_PER_EVENT)]
        whole = await self.call_unparsed(path, body, tokens * _LOGPROBS_PER_EVENT)
        return list(filter(None, (parse_object(event.data or b"") for event in EventSplitter().feed(whole))))

    async def call_unparsed(self, path: str, body: Json | None, logprobs: int) -> bytes:
        return (await self._call(path, body, logprobs))[0]

    async def _call(self, path: str, body: Json | None, logprobs: int) -> tuple[bytes, _Answered]:
        sent, seconds = None if body is None else dump_quickly(body), self.timeout
        answered: _Answered = lambda answer: None  # noqa: E731
        if body and path in _RUN_THE_MODEL:
            size = CallSize.of(body, sent or b"")
            seconds = size.seconds_allowed(seconds)
            if (metered := _METERED.get()) and metered[0] is self:
                answered = await metered[1](body, size)
        limit = SMALL_REPLY_BYTES + 8 * len(sent or b"") + BYTES_PER_LOGPROB * logprobs
        with self.reaching(path, seconds), self._silence.awaiting(path in _RUN_THE_MODEL):
            reuse = not (body and body.get("stream"))
            async with (
                asyncio.timeout(seconds),
                self.request(path, sent, JSON if sent else [], reuse) as reply,
            ):
                if reply.status != 200:
                    if reply.status < 500:
                        answered(None)
                    refusal = InvalidCall if reply.status in REFUSALS else CallRefused
                    raise refusal(self.role, path, reply.status)
                whole = await reply.read(limit)
                if len(whole) > limit:
                    raise self.bad_reply(f"its reply to {path} is far larger than what was asked for")
        return whole, answered

    @asynccontextmanager
    async def request(
        self, path: str, body: bytes | None, fields: Fields, reuse: bool = False
    ) -> AsyncIterator[Answer]:
        """GET `path`, or POST `body` to it, with no timeout. Leaving the block early stops the generation.

        The connection is kept only with `reuse`, since llama.cpp drops it after a stream without saying so.
        """
        pool, method = self._pool, b"GET" if body is None else b"POST"
        if not reuse:
            fields = [*fields, (b"Connection", b"close")]
        head = pool.request_head(method, path.encode(), self._fields + fields, len(body or b""))
        connection = (used := pool.reuse()) or await pool.connect()
        try:
            try:
                await connection.exchange(head, body or b"", bodiless=False)
            except UpstreamError:
                if not (used and body is None):
                    raise
                connection = await pool.connect()  # the reused connection was dead; a GET is safe to repeat
                await connection.exchange(head, b"", bodiless=False)
            answer = pool.answer(connection)
            answer.decompress()
            yield answer
        finally:
            pool.release(connection, streamed=not reuse)

    async def call_if_offered(self, path: str, ignore_errors: bool = False) -> Json:
        """Like `call`, but gives {} for a missing or forbidden route. `ignore_errors` forgives any error."""
        try:
            return await self.call(path)
        except AuditError as error:
            if ignore_errors or (isinstance(error, CallRefused) and error.status in (401, 403, 404, 405)):
                return {}
            raise

    @contextmanager
    def reaching(self, path: str, seconds: float | None = None) -> Iterator[None]:
        """Turn a timeout or a connection failure in the block into an `AuditError` that names the server."""
        try:
            yield
        except TimeoutError as error:
            detail = f"the {self.role} did not answer {path} within {seconds or self.timeout:g} s"
            raise AuditError(Reason.of_call(self.role, "timeout"), detail) from error
        except UpstreamError as error:
            detail = f"the {self.role} at {self.url} did not answer {path} ({error.cause})"
            if isinstance(error.__cause__, ssl.SSLCertVerificationError):
                detail = f"the certificate of the {self.role} at {self.url} is not trusted. See --ca-file"
            raise AuditError(Reason.of_call(self.role, "unreachable"), detail) from error

    @contextmanager
    def reading(self, what: str, reraise: type[Exception] = AuditError) -> Iterator[None]:
        """Turn an error from reading a malformed reply into an `AuditError`. `reraise` passes unchanged."""
        try:
            yield
        except reraise:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise self.bad_reply(f"its reply to {what} has an unexpected shape") from error

    def bad_reply(self, why: str) -> AuditError:
        return AuditError(
            Reason.of_call(self.role, "bad_reply"), f"the {self.role} cannot be understood: {why}"
        )

    def lacks(self, what: str) -> AuditError:
        return AuditError(
            Reason.of_call(self.role, "lacks"), f"the {self.role}'s dialect does not offer {what}"
        )
