"""Fetches and checks one huge reply, away from the process that times the other streams.

`python -m bench.relay.receiver PORT` prints a line when it is ready, and then reads a `Chat` as JSON.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict

import uvloop

from bench.relay import BenchError
from bench.relay.load import connections
from bench.relay.processes import ROOT, module
from bench.relay.traffic import Chat


@asynccontextmanager
async def receiver(port: int) -> AsyncIterator[Callable[[Chat], Awaitable[None]]]:
    """Starting Python is over by the time this yields, so it disturbs nothing that is timed."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*module("receiver", port), stdin=pipe, stdout=pipe, cwd=ROOT)
    assert child.stdin
    assert child.stdout

    async def ready() -> None:
        if not await child.stdout.readline():
            raise BenchError("a huge reply did not arrive whole")

    async def fetch(chat: Chat) -> None:
        child.stdin.write(json.dumps(asdict(chat)).encode() + b"\n")
        await ready()

    try:
        await ready()
        yield fetch
    finally:
        if child.returncode is None:
            child.terminate()
        await child.wait()


async def main(port: int) -> None:
    while line := input("ready\n"):
        async with connections(port, 1) as (client,):
            await client.chat(Chat(**json.loads(line)))


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
