"""What does `--hold window` do to a stream of 300 tokens? `python -m bench.windows [lab|vllm]`

The lab's stream is paced to 50 tokens a second, and vLLM goes at its own pace. Rounds go to the server
directly and through the proxy, in turns. In one more, the stream is another prompt's from token 150 on.
"""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import click
from aiohttp import web

from bench.labs import lab
from tests.real.vllm_server import vllm
from tests.support.pacing import Pacing
from tests.support.process import serve

TOKENS, WRONG_FROM, ROUNDS = 300, 150, 3


class Timing(NamedTuple):
    first_text: float
    end: float
    tokens: int
    withheld: bool


async def timed(session: aiohttp.ClientSession, url: str, model: str, number: int) -> Timing:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": f"Write chapter {number} of a sea story."}],
    }
    body |= {"stream": True, "temperature": 0, "max_tokens": TOKENS, "min_tokens": TOKENS}
    start, arrivals, withheld = time.monotonic(), [], False
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        async for line in reply.content:
            withheld |= b"policy_violation" in line
            if b'"content":' in line and b'"role"' not in line:
                arrivals.append(time.monotonic() - start)
    return Timing(arrivals[0], time.monotonic() - start, len(arrivals), withheld)


async def measure(engine: str) -> None:
    async with AsyncExitStack() as stack:
        if engine == "lab":
            model, servers = "lab", [await stack.enter_async_context(lab()) for _ in range(2)]
        else:
            model, servers = "smol", [stack.enter_context(vllm("float32")) for _ in range(2)]
        pacing = Pacing(servers[0], 0.02 if engine == "lab" else 0)
        runner = web.AppRunner(pacing.app(), access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        candidate, folder = (
            f"http://127.0.0.1:{runner.addresses[0][1]}",
            stack.enter_context(tempfile.TemporaryDirectory()),
        )
        serving = serve(Path(folder), candidate, servers[1], "--mode", "block", "--hold", "window")
        proxy = await asyncio.to_thread(serving.__enter__)
        stack.push_async_callback(asyncio.to_thread, serving.__exit__, None, None, None)
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()))
        await timed(session, proxy.url, model, 0)  # the first audit asks both servers about their settings
        rounds = [
            [await timed(session, url, model, n + 1) for url in (candidate, proxy.url)] for n in range(ROUNDS)
        ]
        pacing.wrong_from = WRONG_FROM + 1  # the first event has the role alone
        wrong = await timed(session, proxy.url, model, 9)
    print(f"Direct, a stream takes {median(direct.end for direct, _ in rounds):.1f} s. To that, in windows:")
    print(f"  first text: {median(held.first_text / direct.end for direct, held in rounds):.3f}")
    print(f"  end: {median(held.end / direct.end for direct, held in rounds):.3f}")
    print(f"Wrong from token {WRONG_FROM}: {wrong.tokens} were released. An error followed: {wrong.withheld}")


@click.command(help=__doc__)
@click.argument("engine", type=click.Choice(["lab", "vllm"]), default="lab")
def main(engine: str) -> None:
    asyncio.run(measure(engine))


if __name__ == "__main__":
    main()
