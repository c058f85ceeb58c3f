"""driftgate's own JSON calls to one server. They share no connection and no API key with any client."""

import io
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import aiohttp

from driftgate.core.apis import PATHS
from driftgate.core.evidence import AuditError, Reason
from driftgate.core.evidence.reasons import Role
from driftgate.core.wire.jsontext import LARGE_BYTES, Json, dump_quickly, parse_object
from driftgate.core.wire.sse import EventSplitter
from driftgate.engines.call_size import CallSize
from driftgate.engines.silence import Silence
from driftgate.engines.threads import run_in_thread

JSON = {"Content-Type": "application/json"}

SMALL_REPLY_BYTES = 2 << 20
BYTES_PER_LOGPROB = 256

_LOGPROBS_PER_EVENT = 32
"""Room for one token's event, as a number of logprobs."""

_CLOSE = {"Connection": "close"}
"""llama.cpp drops a connection after a stream without saying so."""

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


class Refused(AuditError):
    """The server's status was not 200. Its error message may quote a prompt, so it is not kept."""

    def __init__(self, role: Role, path: str, status: int) -> None:
        hint = "" if (role, status) == ("server", 400) else _HINTS.get(status, "").format(role=role)
        super().__init__(Reason.of_call(role, "refused"), f"the {role} answered {status} to {path}.{hint}")
        self.status = status


class Connection:
    def __init__(self, role: Role, url: str, key: str | None, timeout: float, tls: ssl.SSLContext) -> None:
        self.role = role
        self.url = url
        self._timeout = timeout
        self._silence = Silence(timeout)
        self.session = aiohttp.ClientSession(
            # Engines drop idle connections after 5 s, and reusing one just then would fail the call.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1, ssl=tls),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            read_bufsize=1 << 20,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=timeout),
        )

    @property
    def silent_seconds(self) -> float:
        return self._silence.seconds

    def meter_with(self, meter: _Meter) -> None:
        """From now on, each call of the current task that runs the model goes through `meter`."""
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
        sent, seconds = None if body is None else dump_quickly(body), self._timeout
        answered: _Answered = lambda answer: None  # noqa: E731
        if body and path in _RUN_THE_MODEL:
            size = CallSize.of(body, sent or b"")
            seconds = size.seconds_allowed(seconds)
            if (metered := _METERED.get()) and metered[0] is self:
                answered = await metered[1](body, size)
        limit = SMALL_REPLY_BYTES + 8 * len(sent or b"") + BYTES_PER_LOGPROB * logprobs
        with self.reaching(path, seconds), self._silence.awaiting(path in _RUN_THE_MODEL):
            async with self.session.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=io.BytesIO(sent) if sent and len(sent) > LARGE_BYTES else sent,
                headers=JSON | _CLOSE if body and body.get("stream") else JSON if sent else None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds),
            ) as reply:
                if reply.status != 200:
                    if reply.status < 500:
                        answered(None)
                    raise Refused(self.role, path, reply.status)
                parts = []
                async for chunk, _ in reply.content.iter_chunks():
                    parts.append(chunk)
                    if reply.content.total_bytes > limit:
                        raise self.bad_reply(f"its reply to {path} is far larger than what was asked for")
        return b"".join(parts), answered

    async def call_if_offered(self, path: str, or_else: bool = False) -> Json:
        """Like `call`, but gives {} if the route is missing or forbidden. `or_else` forgives any error."""
        try:
            return await self.call(path)
        except AuditError as error:
            if or_else or (isinstance(error, Refused) and error.status in (401, 403, 404, 405)):
                return {}
            raise

    @contextmanager
    def reaching(self, path: str, seconds: float | None = None) -> Iterator[None]:
        """Blame the server for a call that does not complete."""
        try:
            yield
        except TimeoutError as error:
            detail = f"the {self.role} did not answer {path} within {seconds or self._timeout:g} s"
            raise AuditError(Reason.of_call(self.role, "timeout"), detail) from error
        except aiohttp.ClientConnectorCertificateError as error:
            detail = f"the certificate of the {self.role} at {self.url} is not trusted. See --ca-file"
            raise AuditError(Reason.of_call(self.role, "unreachable"), detail) from error
        except aiohttp.ClientError as error:
            detail = f"the {self.role} at {self.url} did not answer {path} ({type(error).__name__})"
            raise AuditError(Reason.of_call(self.role, "unreachable"), detail) from error

    @contextmanager
    def reading(self, what: str, letting: type[Exception] = AuditError) -> Iterator[None]:
        """Blame the server for a reply that does not have its dialect's shape."""
        try:
            yield
        except letting:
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
