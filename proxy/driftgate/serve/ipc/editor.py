"""Removes the audit's fields from a reply, without holding up the relay's other streams.

A small payload is edited in the event loop, and a large one in a thread. Writing and freeing a JSON value
holds the GIL throughout, so a payload over `HUGE_BYTES` gets a process of its own. The supervisor forks that
process, so editing works even while the auditor is down.
"""

import asyncio
import gc
import pickle
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing, nullcontext, suppress
from typing import NamedTuple

from driftgate.audit.collecting.collector import Collector, shown
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.wire.jsontext import LARGE_BYTES, Json, parse_object
from driftgate.engines import Identity, dialect_of

HUGE_BYTES = 1 << 20
_SECONDS = 120
_LENGTH_BYTES = 8
_READ_BYTES = 1 << 18
_FREED_AT_ONCE = 64


class _Job(NamedTuple):
    """The first thing that an editing process reads. The request and the payload follow it."""

    candidate: Identity
    api: str
    header_fields: Json
    logprobs: bool
    request_size: int
    payload_size: int


class Editor:
    def __init__(self, connect: Callable[[], socket.socket] | None) -> None:
        """`connect` gives a socket to a new process that runs `edit_one`."""
        self._connect = connect
        self._large_turn, self._huge_turn = asyncio.Lock(), asyncio.Lock()

    def turn(self, size: int) -> AbstractAsyncContextManager[None]:
        """A lock to hold while a payload of `size` is whole in memory, so that large ones take turns.

        Its holder must not wait for a client or a server, or a slow one would hold up the other replies.
        """
        if size <= LARGE_BYTES:
            return nullcontext()
        return self._large_turn if size <= HUGE_BYTES else self._huge_turn

    async def shown(self, collector: Collector, request: bytes, payload: bytes) -> bytes | None:
        if len(payload) <= LARGE_BYTES:
            return collector.shown(payload)
        if len(payload) > HUGE_BYTES and self._connect:
            with suppress(OSError, EOFError):
                async with asyncio.timeout(_SECONDS):
                    return await _ask(self._connect(), collector, request, payload)
        return await asyncio.to_thread(collector.shown, payload)


async def _ask(end: socket.socket, collector: Collector, request: bytes, payload: bytes) -> bytes | None:
    assert collector.dialect is not None
    assert collector.api is not None
    reader, writer = await asyncio.open_unix_connection(sock=end)
    with closing(writer):
        logprobs = collector.record.evidence == "logprobs"
        job = _Job(
            collector.dialect.identity,
            collector.api,
            collector.header_fields,
            logprobs,
            len(request),
            len(payload),
        )
        writer.writelines([pickle.dumps(job), request, payload])
        size, parts = int.from_bytes(await reader.readexactly(_LENGTH_BYTES)), []
        while size:
            parts.append(await reader.readexactly(min(size, _READ_BYTES)))
            size -= len(parts[-1])
    return await joined(parts) or None


async def joined(parts: list[bytes]) -> bytes:
    """Join and empty `parts`. A large join releases the GIL. Freeing does not, so it is done in steps."""
    if sum(map(len, parts)) <= HUGE_BYTES:
        whole = b"".join(parts)
    else:
        whole = await asyncio.to_thread(b"".join, parts)
        while len(parts) > _FREED_AT_ONCE:
            del parts[-_FREED_AT_ONCE:]
            await asyncio.sleep(0)
    parts.clear()
    return whole


def edit_one(end: socket.socket) -> None:
    gc.disable()  # the process ends with the job
    end.setblocking(True)
    with suppress(OSError, EOFError), end.makefile("rwb") as file:
        job: _Job = pickle.load(file)
        body = (parse_object(file.read(job.request_size)) or {}) | job.header_fields
        observation = dialect_of(job.candidate).observe(GenerationRequest.of(job.api, body), job.logprobs)
        edited = shown(job.api, observation, file.read(job.payload_size), may_hold_gil=True) or b""
        file.writelines([len(edited).to_bytes(_LENGTH_BYTES), edited])
