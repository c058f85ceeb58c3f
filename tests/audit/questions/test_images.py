"""Replies after images. The lab sees none, so its servers are given words in place of each."""

import json
import zlib

import pytest
from aiohttp import ClientSession, web

from driftgate.lab.checkpoint import ASSISTANT_HEADER
from driftgate.lab.tiny import WORDS
from tests.support.servers import CHAT, chat

INLINE, REMOTE = "data:image/png;base64,AAAA", "https://example.invalid/a.png"


def seeing(lab, instead=None):
    """Also continues a final message, as vLLM does. With `instead`, every image is taken for that one."""

    def words(part):
        if part["type"] == "text":
            return part["text"]
        start = zlib.crc32((instead or part["image_url"]["url"]).encode()) % 200
        return " " + " ".join(WORDS.split()[start : start + 4])

    async def tamper(request, handler):
        body = await request.json()
        turns = body.get("messages") or []
        for turn in (each for each in turns if isinstance(each["content"], list)):
            turn["content"] = "".join(map(words, turn["content"]))
        if not body.pop("continue_final_message", False):
            request._read_bytes = json.dumps(body).encode()
            return await handler(request)
        tokenizer = lab.engine.checkpoint.tokenizer
        ids = tokenizer.encode(tokenizer.render(turns[:-1], False) + ASSISTANT_HEADER + turns[-1]["content"])
        if request.path != CHAT:
            return web.json_response({"tokens": ids})
        asked = {name: value for name, value in body.items() if name not in ("messages", "top_logprobs")}
        async with (
            ClientSession() as client,
            client.post(lab.url + "/v1/completions", json=asked | {"prompt": ids, "logprobs": 20}) as reply,
        ):
            answer = await reply.json()
        return web.json_response(answer | answer["choices"][0])

    lab.tamper = tamper
    return lab


def showing(url, **fields):
    return chat(
        [{"type": "image_url", "image_url": {"url": url}, "uuid": "mine"}, {"type": "text", "text": " So?"}],
        **fields,
    )


@pytest.fixture
def start(start_lab, start_proxy):
    async def started(instead=None, weight_bits=None, **options):
        reference = seeing(await start_lab())
        return await start_proxy(
            seeing(await start_lab(weight_bits=weight_bits), instead), reference, **options
        ), reference

    return started


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.7, "seed": 1, "stream": True}], ids=str)
async def test_a_reply_after_an_image_is_audited_and_another_image_is_a_violation(start, fields):
    (honest, reference), (mixed_up, _) = await start(), await start(instead="another")
    assert (await honest.audit(showing(INLINE, **fields))).outcome == "clean"
    assert (await mixed_up.audit(showing(INLINE, **fields))).outcome == "violation"
    assert not any(b"mine" in seen.body for seen in reference.generations)


async def test_replies_to_different_images_are_different_evidence(start):
    proxy, _ = await start(instead="another")
    records = [await proxy.audit(showing(INLINE + str(number))) for number in range(3)]
    assert (len({each.prompt_fingerprint for each in records}), proxy.auditor.verdict()["verdict"]) == (
        3,
        "fail",
    )


async def test_a_remote_image_is_not_sent_unless_allowed_and_then_cannot_convict_or_pass_a_broken_build(
    start,
):
    proxy, reference = await start()
    assert (await proxy.audit(showing(REMOTE))).reason == "multimodal"
    assert not any(REMOTE.encode() in seen.body for seen in reference.seen)
    (honest, _), (changed, _) = (
        await start(remote_images="send"),
        await start(weight_bits=3, remote_images="send"),
    )
    assert (await honest.audit(showing(REMOTE))).outcome == "clean"
    record = await changed.audit(showing(REMOTE))
    assert (record.reason, record.flagged, record.findings) == ("multimodal", True, [])
