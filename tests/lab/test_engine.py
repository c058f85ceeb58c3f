"""Batching, cancellation and the prefix cache."""

import asyncio

import pytest
from aiohttp import ClientSession, web

from driftgate.lab import ENGINE, create_app, tiny
from driftgate.lab.cache import KVCache, PrefixCache
from driftgate.lab.engine import MAX_BATCH
from driftgate.lab.llama import Llama

PROMPT = list(range(40, 90))


@pytest.fixture
def batches(monkeypatch):
    """The number of sequences in each forward pass."""
    sizes, forward = [], Llama.forward
    monkeypatch.setattr(
        Llama, "forward", lambda self, batch: sizes.append(len(batch)) or forward(self, batch)
    )
    return sizes


async def cached(lab, prompt, **fields):
    reply = await lab.complete(prompt, **{"max_tokens": 1} | fields)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_whole_blocks_are_reused_within_a_salt_only(lab):
    salts = ["a", "a", "b", None, None]
    assert [await cached(lab, PROMPT, cache_salt=salt) for salt in salts] == [0, 48, 0, 0, 48]
    assert await cached(lab, PROMPT[:48]) == 32
    assert await cached(lab, [*PROMPT[:20], 1, *PROMPT[21:]]) == 16


async def test_scoring_writes_the_cache_but_does_not_read_it(lab):
    assert [await cached(lab, PROMPT, prompt_logprobs=top) for top in (1, 1, None)] == [0, 0, 48]


async def test_a_reply_is_cached_for_the_next_turn(lab):
    reply = await lab.complete(PROMPT, max_tokens=20, ignore_eos=True, return_token_ids=True)
    assert await cached(lab, PROMPT + reply["choices"][0]["token_ids"]) == 64


def test_a_full_cache_drops_the_end_of_the_oldest_prefix_first():
    source = KVCache(tiny.SHAPE, float)
    source.reserve(48)
    source.length = 48
    prefixes = PrefixCache(max_bytes=source.states[..., :64, :].nbytes)
    for salt in ("old", "new"):
        prefixes.store(salt, PROMPT, source)
    for salt, length in (("old", 16), ("new", 48)):
        restored = KVCache(tiny.SHAPE, float)
        prefixes.restore(salt, PROMPT, restored)
        assert restored.length == length


async def test_concurrent_requests_share_forward_passes_and_the_excess_waits(lab, batches):
    fields = {"n": MAX_BATCH - 1, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    replies = await asyncio.gather(lab.complete("The", **fields), lab.complete("The sea", **fields))
    assert max(batches) == MAX_BATCH
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [8 * (MAX_BATCH - 1)] * 2


@pytest.mark.parametrize("cancel_handlers", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_cancels_the_generation(batches, stream, cancel_handlers):
    runner = web.AppRunner(create_app(), handler_cancellation=cancel_handlers)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()

    async def ask():
        body = {"prompt": "The", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
        async with ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as client:
            await (await client.post("/v1/completions", json=body)).read()

    try:
        asking = asyncio.create_task(ask())
        while not batches and not asking.done():
            await asyncio.sleep(0.001)
        asking.cancel()
        while runner.app[ENGINE].active:
            await asyncio.sleep(0.001)
        assert 0 < len(batches) < 4000
    finally:
        await runner.cleanup()


async def test_a_failed_step_is_reported_and_the_engine_carries_on(lab, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Llama, "forward", lambda self, batch: 1 / 0)
        assert (await lab.client.post("/v1/completions", json={"prompt": "The"})).status == 500
        assert (await lab.complete("The", stream=True))[-1]["error"]["code"] == 500
    assert await lab.tokens()
