"""Ollama's own routes, and its default settings."""

import json

import pytest

from driftgate.core.wire.sse import LineSplitter
from driftgate.engines.entries import counted_choices
from tests.support.servers import until

CHAT, GENERATE = "/api/chat", "/api/generate"
TURNS = [{"role": "user", "content": "Describe a harbour."}]
KINDS = [
    (CHAT, {"messages": TURNS}),
    (CHAT, {"messages": TURNS, "stream": False}),
    (GENERATE, {"prompt": "Describe a market."}),
    (GENERATE, {"prompt": "Once upon a time", "raw": True, "stream": False}),
]


def asking(fields, **options):
    return {"model": "lab", "options": {"num_predict": 24, "temperature": 0} | options} | fields


@pytest.fixture
def pair(start_engine, start_proxy):
    async def start(modelfile=None, proxy=None, **faults):
        candidate = await start_engine("ollama-own", {"modelfile": modelfile}, **faults)
        return candidate, await start_proxy(candidate, await start_engine("vllm"), **proxy or {})

    return start


async def test_an_honest_build_is_clean_and_its_client_sees_no_difference(pair):
    candidate, proxy = await pair()
    for done, (path, fields) in enumerate(KINDS, 1):
        through = (await proxy.post(asking(fields), path)).data
        async with proxy.client.post(candidate.url + path, json=asking(fields)) as direct:
            assert [*map(json.loads, through.splitlines())] == [
                *map(json.loads, (await direct.read()).splitlines())
            ]
        record = (await proxy.records(done))[-1]
        assert (record.outcome, record.traits.streamed) == ("clean", "stream" not in fields)
        assert {"agreement", "kl", "text"} <= record.choices[0].measures.keys()


@pytest.mark.parametrize(
    ("fault", "check"),
    [({"weight_bits": 3}, "kl"), ({"double_bos": True}, "prompt"), ({"stuck_token": True}, "agreement")],
)
async def test_a_broken_build_is_withheld_on_both_routes(pair, fault, check):
    _, proxy = await pair({"repeat_penalty": 1}, {"mode": "block", "on_fail": "continue"}, **fault)
    for done, (path, fields) in enumerate(KINDS[::2], 1):
        assert (await proxy.post(asking(fields), path)).status == 502
        assert check in {each.check for each in (await proxy.records(done))[-1].findings}


async def test_a_modelfiles_settings_are_the_requests_defaults(pair):
    _, proxy = await pair({"temperature": 0, "num_predict": 12, "repeat_penalty": 1.8})
    record = await proxy.audit({"model": "lab", "messages": TURNS}, path=CHAT)
    assert (record.outcome, "agreement" in record.choices[0].measures) == ("clean", True)


async def test_a_prompt_that_was_cut_is_a_finding_unless_the_client_asked_for_so_small_a_context(pair):
    _, proxy = await pair()
    turns = [{"role": "user", "content": "a b " * 40}, {"role": "assistant", "content": "Yes."}, *TURNS]
    for context, outcome in ((64, "skipped"), (4096, "violation")):
        assert (await proxy.audit(asking({"messages": turns}, num_ctx=context), path=CHAT)).outcome == outcome


async def test_loading_a_model_is_neutral_and_a_context_cannot_be_judged(pair):
    _, proxy = await pair()
    assert (await proxy.audit({"model": "lab"}, path=GENERATE)).neutral
    record = await proxy.audit(asking({"prompt": "More.", "context": [1, 2]}), path=GENERATE)
    assert (record.reason, record.neutral) == ("stateful", False)


async def test_other_weights_under_the_same_name_start_a_new_run(start_engine, start_proxy):
    weights = ["a" * 64]
    proxy = await start_proxy(
        await start_engine("ollama-own", {"weights": weights}), await start_engine("vllm")
    )
    before = proxy.auditor.verdict()["run"]
    assert before["candidate"].startswith("openai 0.0.0 ollama")
    weights[0] = "b" * 64
    await proxy.auditor.candidate.identify()
    await until(lambda: proxy.auditor.verdict()["run"]["id"] != before["id"])


@pytest.mark.parametrize("size", [1, 3, 100])
def test_lines_come_out_whole_however_they_are_cut(size):
    stream, splitter = b'{"a":"\xe2\x80\xa8\\n"}\r\n\n{"b":1}\n{"c"', LineSplitter()
    lines = [line for at in range(0, len(stream), size) for line in splitter.feed(stream[at : at + size])]
    assert [line.data for line in lines] == [b'{"a":"\xe2\x80\xa8\\n"}', None, b'{"b":1}']
    assert b"".join(line.raw for line in lines) + splitter.rest == stream
    assert lines[0].with_data(b"{}") == b"{}\r\n"


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        ("a\uff01 b", ["a", "\ufffd\ufffd", "\ufffd", " b"], [b"a", b"\xef\xbc", b"\x81", b" b"]),
        ("a\ufffd b", ["a", "\ufffd", " b"], [b"a", "\ufffd".encode(), b" b"]),
        ("a lost words b", ["a", "\ufffd", "\ufffd", " b"], [b"a", *["\ufffd".encode()] * 2, b" b"]),
    ],
)
def test_parts_of_a_character_are_taken_from_the_text_only_where_they_fit(text, tokens, expected):
    entries = [{"token": each, "logprob": -1.0, "bytes": list(each.encode())} for each in tokens]
    choice = {"message": {"content": text}, "logprobs": {"content": entries}, "finish_reason": "length"}
    (served,) = counted_choices([{"choices": [choice]}])
    assert [served.names[token] for token in served.token_ids] == expected


async def test_an_option_that_ollama_ignores_does_not_stand_in_for_its_default(pair):
    _, proxy = await pair({"repeat_penalty": 1.5})
    assert (
        await proxy.audit(asking({"messages": TURNS}, repetition_penalty=1), path=CHAT)
    ).outcome == "clean"


async def test_a_reply_past_its_limit_is_a_violation(pair):
    async def longer(request, handler):
        if request.path == CHAT:
            request._read_bytes = json.dumps(await request.json() | asking({})).encode()
        return await handler(request)

    candidate, proxy = await pair()
    candidate.tamper = longer
    record = await proxy.audit(asking({"messages": TURNS}, num_predict=5), path=CHAT)
    assert [each.check for each in record.findings] == ["stop"]


async def test_a_reply_with_split_characters_is_clean(pair):
    _, proxy = await pair()
    turns = [{"role": "user", "content": "Repeat this exactly:\nThe 🦊 and the 你好 of the sea."}]
    assert (await proxy.audit(asking({"messages": turns}, num_predict=40), path=CHAT)).outcome == "clean"
