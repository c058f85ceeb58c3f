"""A later step's audit beside a cold one, on real engines. `python -m bench.long_prompts.real ENGINE`

An honest candidate answers conversations of 10 steps, one step at a time. A tap times the reference. At the
end one more step is audited with the cache off, and whole, which on vLLM is one scoring call.
"""

import asyncio
import tempfile
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import fmean

import aiohttp
import click

from bench.reference_cost import tap
from bench.relay.tables import cell, show
from driftgate.core.evidence import Record
from tests.real.llamacpp_server import llamacpp
from tests.real.long_chats import CONTEXT, Conversation
from tests.real.vllm_server import vllm
from tests.support.process import fetch, serve

STEPS_EACH = 10
REPLY_TOKENS = {"vllm": 32, "llamacpp": 16}
"""At this depth, llama.cpp's CPU build takes 30 times as long for a token outside a large batch."""

_COLD = "--reference-cache", "cold", "--reference-max-tokens", str(CONTEXT)


def servers(engine: str) -> list[AbstractContextManager[str]]:
    if engine == "vllm":
        return [vllm(dtype, "--max-model-len", str(CONTEXT)) for dtype in ("bfloat16", "float32")]
    return [llamacpp("F32", "--parallel", "2", "--ctx-size", str(2 * CONTEXT)) for _ in range(2)]


def audited(
    urls: tuple[str, str], calls: list[float], chats: list[Conversation], *flags: str
) -> list[tuple[Record, float]]:
    """Each step's record, and the reference's seconds for it. Spot checks, which are cold, are off."""
    results = []
    with tempfile.TemporaryDirectory() as name:
        (policy := Path(name, "policy.toml")).write_text("reference.spot_check_rate = 0")
        usual = "--policy", str(policy), "--preflight", "off", "--reference-timeout", "600"
        with serve(Path(name), *urls, *usual, *flags) as proxy:
            for done, chat in enumerate(chats, 1):
                calls.clear()
                chat.answered(fetch(proxy.url + "/v1/chat/completions", chat.next_request())[1])
                record = proxy.records(done, seconds=3600)[-1]
                results.append((record, sum(calls)))
                said = record.traits.prompt_tokens, record.reason or record.outcome, record.cost
                click.echo(f"step {done}: {sum(calls):.1f} s, {said}", err=True)
    return results


async def measure(engine: str, candidate: str, reference: str, steps: int) -> None:
    calls: list[float] = []
    conversations = [Conversation(seed, REPLY_TOKENS[engine]) for seed in range(steps // STEPS_EACH + 1)]
    chats = [conversations[step // STEPS_EACH] for step in range(steps)]
    patient = aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(force_close=True)
    )
    async with patient as session, tap(session, reference, calls) as tapped:
        warm = await asyncio.to_thread(audited, (candidate, tapped), calls, chats)
        cold = await asyncio.to_thread(audited, (candidate, tapped), calls, conversations[-1:], *_COLD)
    whole = [each for each in warm[1:] if each[0].traits.reply_tokens == REPLY_TOKENS[engine]]
    groups = {"Cold": cold, "The first step": warm[:1], "Later, of full length": whole, "All steps": warm}
    rows = []
    for name, results in groups.items():
        records, seconds = zip(*results, strict=True)
        prompt = fmean(each.traits.prompt_tokens or 0 for each in records)
        computed = fmean(each.cost.tokens for each in records)
        outcomes = dict(Counter(each.reason or each.outcome for each in records))
        figures = cell(prompt), cell(computed), cell(fmean(seconds), 1), cell(fmean(seconds) / cold[0][1], 2)
        rows.append([name, *figures, str(outcomes)])
    heads = ["Audit", "Prompt tokens", "Computed", "Reference's seconds", "To cold", "Outcomes"]
    show(f"Long prompts on {engine}", f"Replies of {REPLY_TOKENS[engine]} tokens.", heads, rows)


@click.command(help=__doc__)
@click.argument("engine", type=click.Choice(list(REPLY_TOKENS)))
@click.option("--steps", default=40)
def main(engine: str, steps: int) -> None:
    with ExitStack() as stack:
        asyncio.run(measure(engine, *map(stack.enter_context, servers(engine)), steps))


if __name__ == "__main__":
    main()
