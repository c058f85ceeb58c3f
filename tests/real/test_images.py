"""Replies after images, on SmolVLM-256M-Instruct. The pictures are drawn here."""

import base64
import random
import struct
import zlib

import pytest
from aiohttp import ClientSession, web

from tests.real.process import SERVED_NAME
from tests.support.servers import CHAT, Backend

pytestmark = pytest.mark.vllm

SIDE = 128
ASKS = ("Describe this picture.", "Which colours do you see?", "What could this be? Explain.")


def picture(seed):
    """A PNG of two coloured boxes on a coloured ground, in base64."""
    rng = random.Random(seed)
    colours = [bytes(rng.choices((0, 128, 255), k=3)) for _ in range(3)]
    boxes = [(rng.randrange(80), rng.randrange(80), rng.randrange(20, 48)) for _ in range(2)]

    def pixel(x, y):
        inside = (at for at, (left, top, size) in enumerate(boxes) if 0 <= x - left < size > y - top >= 0)
        return colours[next(inside, 2)]

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(SIDE)) for y in range(SIDE))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return base64.b64encode(png).decode()


def request(seed):
    """The path and the body. The APIs, streaming and temperatures take turns."""
    data, ask, api = picture(seed), ASKS[seed % 3], ("chat", "chat", "responses", "messages")[seed // 2 % 4]
    body = {"model": SERVED_NAME, "temperature": 0.7 * (seed % 2), "stream": seed % 3 == 0}
    url = f"data:image/png;base64,{data}"
    if api == "responses":
        parts = [
            {"type": "input_image", "image_url": url, "detail": "auto"},
            {"type": "input_text", "text": ask},
        ]
        return "/v1/responses", body | {
            "input": [{"role": "user", "content": parts}],
            "max_output_tokens": 24,
        }
    source = {"type": "base64", "media_type": "image/png", "data": data}
    image = (
        {"type": "image", "source": source}
        if api == "messages"
        else {"type": "image_url", "image_url": {"url": url}}
    )
    turns = [{"role": "user", "content": [image, {"type": "text", "text": ask}]}]
    return CHAT if api == "chat" else "/v1/messages", body | {"messages": turns, "max_tokens": 24}


async def test_honest_replies_after_images_are_clean(start_proxy, vllm_vision_bf16, vllm_vision):
    proxy = await start_proxy(Backend(vllm_vision_bf16), Backend(vllm_vision), reference_timeout=600)
    for seed in range(20):
        path, body = request(seed)
        await proxy.post(body, path=path)
    records = await proxy.records(20, seconds=900)
    print([(each.outcome, each.detail, [(c.checked, c.tokens) for c in each.choices]) for each in records])
    assert [each.outcome for each in records] == ["clean"] * 20


async def test_a_candidate_that_is_fed_another_image_fails(
    start_proxy, listen, vllm_vision_bf16, vllm_vision
):
    seeds = [0, 1, 2, 3, 8, 9, 10, 11]

    async def mix_up(asked):
        body = await asked.read()
        for seed in seeds:
            body = body.replace(picture(seed).encode(), picture(seed + 100).encode())
        url, headers = vllm_vision_bf16 + asked.path, {"Content-Type": "application/json"}
        async with (
            ClientSession() as client,
            client.request(asked.method, url, data=body, headers=headers) as reply,
        ):
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", mix_up)
    proxy = await start_proxy(Backend(await listen(app)), Backend(vllm_vision), reference_timeout=600)
    for done, seed in enumerate(seeds, 1):
        await proxy.post(request(seed)[1])
        records = await proxy.records(done, seconds=900)
        if (verdict := proxy.auditor.verdict())["verdict"] == "fail":
            break
    print([each.outcome for each in records], verdict["reasons"][0]["message"])
    assert verdict["verdict"] == "fail"
