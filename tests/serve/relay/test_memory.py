"""Long sampled replies take bounded memory, and their clients get them all the same."""

import asyncio
import gc
import json
import tempfile

import pytest
from aiohttp import web

from driftgate.audit import auditor
from driftgate.audit.parse_limiter import PARSED_PER_BYTE, ParseLimiter
from driftgate.core.wire.jsontext import LARGE_BYTES, dump
from driftgate.core.wire.sse import data_event
from driftgate.serve.ipc.editor import Editor
from driftgate.serve.relay.spool import Spool, SpoolMemory
from tests.support.servers import chat, open_stream, until

TOKENS = 5_000
REPLIES = 6
LONG_TEXT = "é" * LARGE_BYTES


def reply_to(body):
    """With the audit's fields it has 1.4 MB. Without them it is still too long to stay in memory."""
    observed = body.get("return_token_ids")
    entry = {"token": "token_id:7", "logprob": -0.5}
    choice = {
        "index": 0,
        "delta" if body.get("stream") else "message": {"content": body["messages"][0]["content"] + LONG_TEXT},
        "logprobs": {"content": [entry | {"top_logprobs": [entry] * 5}] * TOKENS} if observed else None,
        "token_ids": [7] * TOKENS if observed else None,
        "finish_reason": "length",
    }
    data = dump({"choices": [choice], "prompt_token_ids": [1] if observed else None})
    return b": hello\n\n" + data_event(data) + b"data: [DONE]\n\n" if body.get("stream") else data


class Candidate:
    """Stops just short of the end of each reply whose prompt starts with "stalled", until it is released."""

    def __init__(self):
        self.released = asyncio.Event()

    async def answer(self, request):
        body = await request.json()
        if "messages" not in body:
            return web.Response(status=404)
        response = await open_stream(request, **{} if body.get("stream") else {"Content-Type": "text/json"})
        data = reply_to(body)
        await response.write(data[:-100])
        if body["messages"][0]["content"].startswith("stalled"):
            await self.released.wait()
        await response.write(data[-100:])
        return response


@pytest.fixture
def spools(monkeypatch):
    made, make = [], Spool.__init__
    monkeypatch.setattr(Spool, "__init__", lambda self, memory: made.append(self) or make(self, memory))
    return made


@pytest.mark.parametrize("mode", ["log", "block"])
@pytest.mark.parametrize("stream", [False, True])
async def test_stalled_replies_neither_fill_memory_nor_hold_up_others(
    start_mock, start_proxy, spools, monkeypatch, stream, mode
):
    editing, at_once, shown = [], [], Editor.shown

    async def counted(self, sample, request, payload):
        editing.append(payload)
        at_once.append(len(editing))
        try:
            return await shown(self, sample, request, payload)
        finally:
            editing.pop()

    monkeypatch.setattr(Editor, "shown", counted)
    candidate = Candidate()
    proxy = await start_proxy(await start_mock(candidate.answer), queue_mib=0.5, mode=mode)
    bodies = [chat(f"stalled {number}", stream=stream) for number in range(REPLIES)]
    stalled = asyncio.gather(*map(proxy.post, bodies))
    await until(lambda: sum(spool.size > 1 << 20 for spool in spools) == REPLIES)
    memory = spools[0]._memory
    await until(lambda: memory.used <= memory.size + REPLIES * LARGE_BYTES)

    other = chat("prompt", stream=stream)
    assert (await proxy.post(other)).data == reply_to(other)
    candidate.released.set()
    assert [reply.data for reply in await stalled] == list(map(reply_to, bodies))
    assert max(at_once) == 1
    records = await proxy.records(REPLIES + 1)
    assert {(record.reason, record.neutral) for record in records} == {("queue_full", False)}
    await until(lambda: memory.used == 0)


async def test_a_client_that_leaves_frees_its_spool(start_mock, start_proxy, spools):
    proxy = await start_proxy(await start_mock(Candidate().answer), queue_mib=0.5)
    posting = asyncio.create_task(proxy.post(chat("stalled")))
    await until(lambda: any(spool.size > 1 << 20 for spool in spools))
    file = spools[0]._file._opened
    posting.cancel()
    await until(lambda: file.closed and spools[0]._memory.used == 0)


async def test_an_event_with_no_end_yet_counts_against_the_queue_when_only_copied(start_mock, start_proxy):
    candidate = Candidate()
    proxy = await start_proxy(await start_mock(candidate.answer), queue_mib=0.1, evidence="text")
    body = chat("stalled", stream=True)
    posting = asyncio.create_task(proxy.post(body))
    assert [record.reason for record in await proxy.records(1)] == ["queue_full"]
    candidate.released.set()
    assert (await posting).data == reply_to(body)


async def test_long_replies_are_parsed_in_turn_and_not_kept(start_mock, start_proxy, monkeypatch):
    def parsed_replies():
        lists = (each for each in gc.get_objects() if type(each) is list and len(each) == TOKENS)
        return sum(type(each[0]) is dict and each[0] is not each[1] for each in lists)

    alive, read_reply, all_queued = [], auditor.read_reply, asyncio.Event()

    async def counted(*arguments):
        await all_queued.wait()
        reply = await read_reply(*arguments)
        alive.append(parsed_replies())
        return reply

    monkeypatch.setattr(auditor, "read_reply", counted)
    proxy = await start_proxy(await start_mock(Candidate().answer), queue_mib=10)
    gc.collect()
    gc.disable()
    try:
        for number in range(3):
            await proxy.post(chat(str(number), max_tokens=TOKENS))
        all_queued.set()
        assert {record.reason for record in await proxy.records(3)} == {"reference_unreachable"}
    finally:
        gc.enable()
    assert alive == [1, 1, 1]


async def test_a_short_reply_does_not_wait_for_room_and_a_long_one_is_not_overtaken():
    room, entered, leave = ParseLimiter(5 * LARGE_BYTES * PARSED_PER_BYTE), [], asyncio.Event()

    async def audit(name, size):
        async with room.reserve(size * LARGE_BYTES):
            entered.append(name)
            await leave.wait()

    sizes = {"first": 2, "too long": 9, "would fit": 2, "short": 1}
    audits = asyncio.gather(*(audit(*each) for each in sizes.items()))
    await until(lambda: "short" in entered)
    assert entered == ["first", "short"]
    leave.set()
    await audits
    assert entered[2:] == ["too long", "would fit"]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("disk_bytes", [0, 200_000, 10**9])
async def test_a_spool_gives_back_every_byte_whatever_the_disk_takes(monkeypatch, disk_bytes, whole):
    temporary = tempfile.TemporaryFile

    def small_file(**options):
        if not disk_bytes:
            raise OSError(30, "Read-only file system")
        file = temporary(**options)

        def write(data):
            if file.tell() >= disk_bytes:
                raise OSError(28, "No space left on device")
            return type(file).write(file, data[: disk_bytes - file.tell()])

        file.write = write
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", small_file)
    spool = Spool(memory := SpoolMemory(0))
    parts = [b"%07d" % number * 1000 for number in range(100)]
    for part in parts:
        await spool.add(part)
    assert (memory.used <= LARGE_BYTES) == (disk_bytes == 10**9)
    got = await spool.take() if whole else b"".join([piece async for piece in spool.pieces()])
    assert (got, spool.size, memory.used) == (b"".join(parts), 0, 0)


@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n", b"\r\r", b""])
async def test_a_long_event_is_found_to_end_wherever_its_bytes_are_cut(start_mock, start_proxy, ending):
    def event(logprobs):
        return (
            b"data: " + dump({"choices": [{"delta": {"content": LONG_TEXT}, "logprobs": logprobs}]}) + ending
        )

    count = 2 if ending else 1

    async def answer(request):
        response = await open_stream(request)
        for piece in [event([1])[:-4], *(bytes([byte]) for byte in event([1])[-4:])] * count:
            await response.write(piece)
            await asyncio.sleep(0.005)
        return response

    proxy = await start_proxy(await start_mock(answer))
    assert (await proxy.post(chat(stream=True))).data == event(None) * count


async def test_a_long_refusal_in_a_stream_gives_the_original_its_turn(start_mock, start_proxy):
    async def answer(request):
        body, response = await request.json(), await open_stream(request)
        refusal = data_event(json.dumps({"error": {"code": 400, "message": LONG_TEXT}}).encode())
        await response.write(refusal if "return_token_ids" in body else reply_to(body))
        return response

    proxy, body = await start_proxy(await start_mock(answer)), chat(stream=True)
    assert (await proxy.post(body)).data == reply_to(body)
