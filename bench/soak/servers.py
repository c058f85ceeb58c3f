"""A candidate and a reference in vLLM's dialect. They write their own HTTP, so that they can get it wrong."""

import asyncio
import json
import math
import random
import socket
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, NamedTuple

from aiohttp import WSMsgType, web

from bench.soak.findings import Check, Findings
from bench.soak.orders import AUDIT_FIELDS, BROKEN, HANGING, PROMPTLY_BROKEN, SURPLUS, Order, dump, row_after

CLOSE_CODE = 4000

_JSON = b"Content-Type: application/json\r\n"
_SSE = b"Content-Type: text/event-stream\r\n"
_ABOUT: dict[str, object] = {
    "/v1/models": {"data": [{"id": "soak", "owned_by": "vllm"}]},
    "/version": {"version": "0.0.0"},
}
_SETTLING_SECONDS = 0.25


class Call(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


def _whole(status: int, body: bytes, headers: bytes = _JSON, length: int | None = None) -> bytes:
    return b"HTTP/1.1 %d Soak\r\n%sContent-Length: %d\r\n\r\n%s" % (
        status,
        headers,
        length or len(body),
        body,
    )


def _framed(
    status: int, headers: bytes, pieces: list[bytes], chunked: bool, fault: str, rng: random.Random
) -> list[bytes]:
    """The writes that make up a reply, with any fault of HTTP in them."""
    body = b"".join(pieces)
    writes = [_whole(status, body, headers)]
    if chunked or fault == "bad_chunk":
        writes = [b"%x\r\n%s\r\n" % (len(each), each) for each in [*pieces, b""]]
        writes.insert(0, b"HTTP/1.1 %d Soak\r\n%sTransfer-Encoding: chunked\r\n\r\n" % (status, headers))
    everything = b"".join(writes)
    match fault:
        case "hangs_up" | "silent":
            return []
        case "dies_midway" | "hangs_midway":
            if chunked and rng.random() < 0.5:
                return writes[: rng.randrange(1, len(writes))]
            return [everything[: rng.randrange(1, len(everything) - len(b"0\r\n\r\n"))]]
        case "bad_status_line":
            return [b"HTTP/1.1 two hundred" + everything[len(b"HTTP/1.1 200") :]]
        case "bad_chunk":
            return [*writes[:-2], b"zz" + writes[-2], writes[-1]]
        case "length_too_long":
            return [_whole(status, body, headers, len(body) + rng.randint(1, 99))]
        case "two_lengths":
            return [_whole(status, body, headers + b"Content-Length: 5\r\n")]
        # Surplus shares the reply's write. Sent later, no proxy could tell it from the next reply.
        case "length_too_short":
            return [_whole(status, body + b'"logprobs":null}]}', headers, len(body))]
        case "reply_after_end":
            return [everything + _whole(200, b'{"due to":"nobody"}')]
        case "junk_after_end":
            return [everything + b"\x00junk\r\n\r\n"]
    return writes


async def _send(call: Call, writes: list[bytes], fault: str, rng: random.Random) -> bool:
    """Returns whether the connection is kept."""
    for data in writes:
        cut = len(data) if fault in SURPLUS or rng.random() < 0.7 else rng.randrange(len(data))
        call.writer.write(data[:cut])
        if cut < len(data):
            await asyncio.sleep(0.002)
            call.writer.write(data[cut:])
        await call.writer.drain()
    if fault in HANGING:
        await call.reader.read()
    return fault not in BROKEN and call.headers.get("connection") != "close"


class Server(ABC):
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self._reserved = self._bound(0)  # so that the port stays ours while the server is dead
        self._port: int = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._open: set[asyncio.StreamWriter] = set()
        self._outages: list[tuple[float, float]] = []

    @staticmethod
    def _bound(port: int) -> socket.socket:
        bound = socket.socket(proto=socket.IPPROTO_TCP)  # which asyncio needs, to turn Nagle's delay off
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    async def start(self) -> None:
        self._listener = await asyncio.start_server(self._serve, sock=self._bound(self._port), backlog=1024)

    def stop(self) -> None:
        self._listener.close()
        for writer in self._open:
            writer.transport.abort()

    async def die(self, seconds: float) -> None:
        self._outages.append((died := time.monotonic(), math.inf))
        self.stop()
        await asyncio.sleep(seconds)
        await self.start()
        self._outages[-1] = died, time.monotonic() + _SETTLING_SECONDS

    def was_down(self, since: float) -> bool:
        return any(since < end for _, end in self._outages)

    @abstractmethod
    async def answer(self, call: Call) -> bool:
        """Returns whether the connection is kept."""

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open.add(writer)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                first, *lines = head.decode().strip().split("\r\n")
                headers = {name.lower(): value.strip() for name, value in (x.split(":", 1) for x in lines)}
                if "upgrade" in headers:
                    _become_websocket(writer, head)
                    return
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                if (path := first.split()[1]) in _ABOUT:
                    writer.write(_whole(200, dump(_ABOUT[path])))
                elif not await self.answer(Call(path, headers, body, reader, writer)):
                    break
        self._open.discard(writer)
        writer.close()


def _become_websocket(writer: asyncio.StreamWriter, head: bytes) -> None:
    protocol = web.Server(_echo, access_log=None)()
    writer.transport.set_protocol(protocol)
    protocol.connection_made(writer.transport)
    protocol.data_received(head)


async def _echo(request: web.BaseRequest) -> web.StreamResponse:
    peer = web.WebSocketResponse(protocols=["soak"])
    with suppress(ConnectionError):
        await peer.prepare(request)
        async for message in peer:
            if message.data == "bye":
                await peer.close(code=CLOSE_CODE)
            elif message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                await (peer.send_str if message.type is WSMsgType.TEXT else peer.send_bytes)(message.data)
    return peer


class Candidate(Server):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self.orders: dict[str, Order] = {}
        self.release = asyncio.Event()
        """Lets the streams that are `held` go on."""

    async def answer(self, call: Call) -> bool:
        if (order := self.orders.get(call.headers.get("x-request-id", ""))) is None:
            call.writer.write(_whole(404, b"{}"))  # one of the proxy's own questions
            return True
        observed = b'"return_token_ids"' in call.body
        intact = call.path == order.path and _without_fields(call.body, observed) == dump(order.body)
        self.findings.expect(Check.INTACT, intact, order.nonce, f"the candidate got {call.body[:200]!r}")
        order.sampled |= observed
        rng = random.Random(order.nonce)
        if observed and order.fault == "refuses_fields":
            return await _send(call, [_whole(400, b'{"error":{"code":400}}')], "none", rng)
        order.accepted += 1
        self.findings.expect(Check.ONCE, order.accepted == 1, order.nonce, f"sent again ({order.fault})")
        headers = (_SSE if order.streamed else _JSON) + b"X-Nonce: %s\r\n" % order.nonce.encode()
        chunked = order.streamed or rng.random() < 0.2
        writes = _framed(
            order.status,
            headers,
            order.pieces(observed, b'"logprobs"' in call.body),
            chunked,
            order.fault,
            rng,
        )
        if order.held:
            await _send(call, writes[:2], "none", rng)
            await self.release.wait()
            del writes[:2]
        return await _send(call, writes, order.fault, rng)


def _without_fields(body: bytes, observed: bool) -> bytes:
    with suppress(ValueError):
        if observed:
            return dump({name: value for name, value in json.loads(body).items() if name not in AUDIT_FIELDS})
    return body


class Reference(Server):
    FAULTS = (*PROMPTLY_BROKEN, *SURPLUS, "bad_json", "wrong_shape", "status_503") * 10 + HANGING

    def __init__(self, findings: Findings, seed: int) -> None:
        super().__init__(findings)
        self.faults: tuple[str, ...] = ("none",)
        """Each call to score or probe meets one of these."""
        self._rng = random.Random(seed)

    async def answer(self, call: Call) -> bool:
        asked = json.loads(call.body or b"{}")
        if call.path != "/v1/completions" or not isinstance(asked.get("prompt"), list):
            call.writer.write(_whole(404, b"{}"))
            return True
        fault = self._rng.choice(self.faults)
        self.findings.done["Reference's faults"][fault] += 1
        body = dump({"choices": [[] if fault == "wrong_shape" else _scored(asked["prompt"])]})
        pieces = [body[:-9] if fault == "bad_json" else body]
        writes = _framed(503 if fault == "status_503" else 200, _JSON, pieces, False, fault, self._rng)
        return await _send(call, writes, fault, self._rng)


def _scored(prompt: list[int]) -> dict[str, Any]:
    """A choice that answers both a scoring call and a probe."""
    rows = [{token: {"logprob": value} for token, value in row_after(each).items()} for each in prompt[:-1]]
    top = {f"token_id:{token}": value for token, value in row_after(prompt[-1]).items()}
    logprobs = {"tokens": [next(iter(top))], "token_logprobs": [max(top.values())], "top_logprobs": [top]}
    return {"prompt_logprobs": [None, *rows], "logprobs": logprobs, "text": "", "finish_reason": "length"}
