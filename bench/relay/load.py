"""Shapes of load. Each raises `BenchError` if any reply is wrong."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bench.relay.client import Client
from bench.relay.traffic import Chat

CONNECTIONS = 64
_STAGGER_SECONDS = 0.1
"""Keeps the streams' events from all falling due together."""


@asynccontextmanager
async def connections(port: int, count: int) -> AsyncIterator[list[Client]]:
    """Whatever is in the list at the end is closed."""
    clients: list[Client] = []
    try:
        for _ in range(count):
            clients.append(await Client.connect(port))
        yield clients
    finally:
        for client in clients:
            client.close()


async def closed_loop(port: int, chat: Chat, count: int) -> None:
    """`count` requests over 64 connections, each sent when the one before it on its connection ends."""
    turns = iter(range(count))

    async def work(at: int, client: Client) -> None:
        if chat.events:
            await asyncio.sleep(at * _STAGGER_SECONDS / CONNECTIONS)
        for _ in turns:
            await client.chat(chat)

    async with connections(port, CONNECTIONS) as clients:
        await asyncio.gather(*(work(*each) for each in enumerate(clients)))


def arrivals(per_second: float, seconds: float, seed: int) -> list[float]:
    """The times of a Poisson process, given its count."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0, seconds) for _ in range(round(per_second * seconds)))


async def open_loop(port: int, chat: Chat, times: list[float], spare: int) -> list[float]:
    """A stream at each of `times`, whatever became of the others. Returns their seconds to the first token.

    `spare` connections are opened beforehand, and more if those run out.
    """

    async def one() -> float:
        client = idle.pop() if idle else await Client.connect(port)
        try:
            await client.chat(chat)
        finally:
            idle.append(client)
        assert client.first_token is not None
        return client.first_token

    async with connections(port, spare) as idle:
        start, streams = time.perf_counter(), []
        for at in times:
            await asyncio.sleep(start + at - time.perf_counter())
            streams.append(asyncio.create_task(one()))
        return await asyncio.gather(*streams)
