"""Print whether a huge reply is better edited in a forked process or in a thread: `python -m bench.editor`.

A task wakes every millisecond, as the relay's other streams do, and notes its longest wait while one
reply is edited. The two ways take turns, and each figure is the median of the rounds.
"""

import asyncio
import gc
import os
import select
import signal
import sys
import time
from functools import partial
from statistics import median
from types import SimpleNamespace

import uvloop
from msgspec.json import encode

from bench.relay import dialect as mock
from bench.relay import model
from bench.relay.tables import cell, show
from driftgate.audit.collecting.collector import shown
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Record
from driftgate.engines import Identity, dialect_of
from driftgate.serve.ipc.editor import Editor, edit_one
from driftgate.serve.processes.socket_broker import SocketBroker

ROUNDS = 5
CASES = [(3_000, False), (40_000, False), (100_000, False), (3_000, True), (40_000, True)]
"""A reply's tokens, and whether it holds a NaN, which only the slower parser takes."""


def fork_editors(broker: SocketBroker) -> None:
    """Fork an editor for each connection, as the supervisor does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([broker.listener], [], []):
        with broker.accept() as end:
            if not os.fork():
                os.nice(10)
                edit_one(end)
                os._exit(0)


async def timed(work) -> tuple[float, float]:
    """The event loop's longest stall during the work, and the work's duration, in ms."""
    task, longest = asyncio.create_task(work), 0.0
    start = last = time.perf_counter()
    while not task.done():
        await asyncio.sleep(0.001)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    task.result()
    return 1000 * longest, 1000 * (last - start)


async def compare(broker: SocketBroker, tokens: int, nan: bool) -> list[str]:
    body = {"messages": [{"role": "user", "content": min(model.WORDS.values())}], "max_tokens": tokens}
    dialect = dialect_of(Identity("vllm", "bench", (model.NAME,)))
    observation = dialect.observe(GenerationRequest.of("chat", body), True)
    sample = SimpleNamespace(
        dialect=dialect,
        api="chat",
        header_fields={},
        record=Record(),
        shown=partial(shown, "chat", observation),
    )
    reply = encode(mock.chat(body | observation.fields))
    if nan:
        reply = reply.replace(b'"logprob":', b'"logprob":NaN,"was":', 1)
    editors = Editor(None), Editor(broker.connect)
    rounds = [
        [await timed(each.shown(sample, encode(body), reply)) for each in editors] for _ in range(ROUNDS)
    ]
    thread, fork = (
        [median(figure) for figure in zip(*way, strict=True)] for way in zip(*rounds, strict=True)
    )
    figures = len(reply) / 1e6, thread[0], fork[0], thread[0] / fork[0], thread[1], fork[1]
    return [f"{tokens:,}" + ", with NaN" * nan, *(cell(figure, 1) for figure in figures)]


def main() -> None:
    sys.setswitchinterval(0.0005)  # these three are the supervisor's settings
    gc.freeze()
    gc.set_threshold(50_000, 50, 100)
    broker = SocketBroker()
    forker = os.fork() or fork_editors(broker)
    try:
        rows = [uvloop.run(compare(broker, *case)) for case in CASES]
    finally:
        os.kill(forker, signal.SIGKILL)
    heads = ["Tokens", "MB", "Stall in a thread, ms", "Forked", "Ratio", "Time in a thread, ms", "Forked"]
    show("Editing a huge reply", f"Medians of {ROUNDS} rounds.", heads, rows)


if __name__ == "__main__":
    main()
