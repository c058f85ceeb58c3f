"""What does an audit cost the reference, beside regenerating the reply? `python -m bench.reference_cost`

One real vLLM plays both roles, and gets one call at a time. driftgate reaches it as the reference through a
tap, which times every call of an audit. Regenerating is the same greedy request, without logprobs. Both
start from a cold cache. DRIFTGATE_TEST_VLLM_F32 can name a server that is already running.
"""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from statistics import median
from typing import Any

import aiohttp
import click
from aiohttp import web

from bench.relay import audits
from bench.relay.processes import HOST, free_ports, url
from bench.relay.relays import ALL_SAMPLED, Relay, driftgate
from bench.relay.tables import cell, show
from tests.real.process import SERVED_NAME
from tests.real.vllm_server import vllm

CASES = ((2, 32), (2, 256), (50, 32), (50, 256))
"""Sentences in the prompt, and tokens in the reply."""
_SENTENCE = "The keeper of the lighthouse counted the ships that passed before the storm came. "


@asynccontextmanager
async def tap(session: aiohttp.ClientSession, engine: str, calls: list[float]) -> AsyncIterator[str]:
    """The URL of a relay that adds the seconds of each POST to `calls`. GETs only watch the build.

    Time during which several calls are in flight is counted once.
    """
    counted_until = 0.0

    async def relay(request: web.Request) -> web.Response:
        nonlocal counted_until
        body, headers = await request.read(), {"Content-Type": "application/json"}
        start = time.perf_counter()
        async with session.request(
            request.method, engine + request.path, data=body, headers=headers
        ) as reply:
            answer = await reply.read()
        if request.method == "POST":
            start, counted_until = max(start, counted_until), time.perf_counter()
            calls.append(counted_until - start)
        return web.Response(status=reply.status, body=answer, headers=headers)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    runner, (port,) = web.AppRunner(app), free_ports(1)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, port).start()
        yield url(port)
    finally:
        await runner.cleanup()


@asynccontextmanager
async def proxy(engine: str, reference: str) -> AsyncIterator[Relay]:
    """Started from a thread, since it calls the tap before it is ready."""
    manager = driftgate(ALL_SAMPLED, engine, reference)
    relay = await asyncio.to_thread(manager.__enter__)
    try:
        yield relay
    finally:
        await asyncio.to_thread(manager.__exit__, None, None, None)


def request(sentences: int, tokens: int, turn: int) -> dict[str, Any]:
    prompt = f"Part {turn + 1}. {_SENTENCE * sentences}Go on with this story, at great length."
    return {
        "model": SERVED_NAME,
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": tokens,
        "ignore_eos": True,
    }


async def measure(engine: str, cases: tuple[tuple[int, int], ...], rounds: int) -> None:
    calls: list[float] = []
    async with (
        aiohttp.ClientSession() as session,
        tap(session, engine, calls) as reference,
        proxy(engine, reference) as relay,
    ):

        async def chat(base: str, body: dict[str, Any]) -> dict[str, int]:
            async with session.post(f"{base}/v1/chat/completions", json=body, raise_for_status=True) as reply:
                return (await reply.json())["usage"]

        async def once(body: dict[str, Any]) -> tuple[float, ...]:
            calls.clear()
            await chat(url(relay.port), body)
            relay.sampled += 1
            await audits.finished(relay)
            start = time.perf_counter()
            usage = await chat(engine, body | {"cache_salt": uuid.uuid4().hex})
            again = time.perf_counter() - start
            return usage["prompt_tokens"], usage["completion_tokens"], len(calls), sum(calls), again

        await once(request(1, 8, 0))  # the first audit also learns about the server
        rows = []
        for case in cases:
            results = [await once(request(*case, turn)) for turn in range(rounds)]
            *counts, audit, again = map(median, zip(*results, strict=True))
            rows.append([*map(cell, counts), cell(audit, 2), cell(again, 2), cell(audit / again, 2)])
        outcomes = await audits.outcomes(relay)
    show(
        "The reference's time per audit",
        f"vLLM in float32 on the CPU, one call at a time. Medians of {rounds}. Audits: {outcomes}.",
        ["Prompt tokens", "Reply tokens", "Calls", "Audit, s", "Regenerating, s", "Ratio"],
        rows,
    )


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="One round of the short replies.")
def main(quick: bool) -> None:
    running = os.environ.get("DRIFTGATE_TEST_VLLM_F32")
    with nullcontext(running.rstrip("/")) if running else vllm("float32") as engine:
        asyncio.run(measure(engine, CASES[::2] if quick else CASES, 1 if quick else 3))


if __name__ == "__main__":
    main()
