import json
import math

import aiohttp
import pytest

from tests.doubles import plain, sglang
from tests.doubles.lab_client import CHAT, COMPLETIONS, tokenizer

ASK = {"model": "lab", "messages": [{"role": "user", "content": "Tell a story"}], "max_tokens": 6, "seed": 1}
PROMPT = {"model": "lab", "prompt": "The fox", "max_tokens": 6, "seed": 1}
LOGPROBS = {"logprobs": True, "top_logprobs": 3}
IDS = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SPLIT = {"logit_bias": {"228": 100, "189": 88, "160": 76}, "repetition_penalty": 2, "max_tokens": 3}


@pytest.fixture
def start(start_lab, listen, stack):
    """Starts a double, and returns a function that posts to it: a stream comes back as a list."""

    async def start(double, **options):
        app = double.create_app((await start_lab()).url, **options)
        session = await stack.enter_async_context(aiohttp.ClientSession(await listen(app)))

        async def ask(path, body=None, status=200):
            async with session.request("POST" if body else "GET", path, json=body) as response:
                text = await response.text()
            assert response.status == status, text
            if text.startswith("data: "):
                assert text.endswith("data: [DONE]\n\n")
                return [json.loads(event[6:]) for event in text.split("\n\n")[:-2]]
            return json.loads(text) if status != 404 else None

        ask.app = app
        return ask

    return start


def choices(answer):
    return [
        choice for chunk in (answer if isinstance(answer, list) else [answer]) for choice in chunk["choices"]
    ]


def entries(answer):
    return [
        entry for choice in choices(answer) for entry in (choice.get("logprobs") or {}).get("content", [])
    ]


def text(answer):
    return "".join((one.get("delta") or one.get("message")).get("content") or "" for one in choices(answer))


async def test_sglang_streams_chat_ids_only_in_a_late_chunk(start):
    ask = await start(sglang)
    assert (await ask(CHAT, ASK | STREAM | {"return_token_ids": True}, 400))["object"] == "error"
    whole = await ask(CHAT, ASK | {"n": 2, "return_token_ids": True, "unknown": 1})
    *steps, ids, usage = await ask(CHAT, ASK | STREAM | IDS | LOGPROBS | {"n": 2})
    assert ids["choices"] == []
    assert ids["sglext"] == {
        "input_ids": whole["choices"][0]["prompt_token_ids"],
        "output_ids": [choice["response_token_ids"] for choice in whole["choices"]],
    }
    assert usage["usage"] == whole["usage"]
    assert len({step["id"] for step in steps}) == 2
    assert entries(steps)[0].keys() == {"token", "bytes", "logprob", "top_logprobs"}


@pytest.mark.parametrize(("parser", "kept"), [(False, [[160]]), (True, [[228], [189], [160]])])
async def test_sglang_streams_lose_textless_steps_without_a_parser(start, parser, kept):
    ask = await start(sglang, parser=parser)
    chunks = await ask(CHAT, ASK | STREAM | LOGPROBS | SPLIT)
    assert text(chunks) == "你"
    assert [entry["bytes"] for entry in entries(chunks)] == kept
    steps = choices(
        await ask(COMPLETIONS, PROMPT | STREAM | SPLIT | {"logprobs": 1, "return_token_ids": True})
    )
    assert [step["logprobs"]["tokens"] for step in steps] == [["ä"], ["½"], ["\xa0"]]
    assert ["prompt_token_ids" in step for step in steps] == [True, False, False]


async def test_sglang_holds_whole_steps_for_a_stop_string(start):
    ask = await start(sglang)
    words = [entry["token"] for entry in entries(await ask(CHAT, ASK | LOGPROBS))]
    chunks = await ask(CHAT, ASK | STREAM | LOGPROBS | {"stop": [words[1] + "~", words[3] + words[4]]})
    assert text(chunks) == "".join(words[:3])
    assert [len(one["logprobs"]["content"]) for one in choices(chunks) if one["logprobs"]] == [1, 2]


async def test_sglang_gives_tool_calls_their_logprobs_in_separate_chunks(start):
    ask = await start(sglang)
    tools = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}]
    body = ASK | {"tools": tools, "tool_choice": "required", "max_tokens": 99}
    chunks = await ask(CHAT, body | STREAM | LOGPROBS)
    assert len(entries(chunks)) == chunks[-1]["usage"]["completion_tokens"]
    assert all(one["delta"] == {"reasoning_content": None} for one in choices(chunks) if one["logprobs"])
    assert choices(chunks)[-1]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("temperature", "original", "scale"), [(0.7, False, 0.7), (0.7, True, 1), (0, False, 1)]
)
async def test_sglang_scales_output_logprobs_but_not_scores(start, temperature, original, scale):
    ask = await start(sglang, original_logprobs=original)
    answer = await ask(CHAT, ASK | LOGPROBS | IDS | {"temperature": temperature})
    prompt, [output] = answer["sglext"].values()
    body = {"input_ids": prompt + output, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    body |= {"logprob_start_len": len(prompt) - 1, "token_ids_logprob": list(range(len(tokenizer().pieces)))}
    meta = (await ask("/generate", body))["meta_info"]
    assert meta["input_token_logprobs"][0] == [None, prompt[-1], None]
    scored = zip(meta["input_token_logprobs"][1:], meta["input_token_ids_logprobs"][1:], strict=True)
    for entry, (score, row) in zip(entries(answer), scored, strict=True):
        exact = score[0] / scale - math.log(sum(math.exp(other[0] / scale) for other in row))
        assert entry["logprob"] == pytest.approx(exact, abs=1e-4 if scale == 1 else 0.02)


async def test_sglang_generate_reports_biased_logprobs_and_cache_hits(start):
    ask = await start(sglang)
    params = {"max_new_tokens": 1, "temperature": 0, "logit_bias": {"7": 100}}
    body = {"input_ids": [300] * 40, "sampling_params": params, "return_logprob": True, "cache_salt": "a/b"}
    metas = [(await ask("/generate", body | extra))["meta_info"] for extra in ({}, {}, {"extra_key": "c"})]
    assert [meta["cached_tokens"] for meta in metas] == [0, 32, 0]
    assert metas[0]["output_token_logprobs"] == [[pytest.approx(0), 7, None]]
    assert metas[0]["finish_reason"] == {"type": "length", "length": 1}
    assert (await ask("/generate", body | {"logprob_start_len": 41}, 400))["error"].keys() == {"message"}
    assert "seed" in (await ask("/generate", body | {"sampling_params": {"seed": 1}}, 400))["error"]


@pytest.mark.parametrize("enabled", [False, True])
async def test_sglang_identity_tokenizer_and_priority(start, enabled):
    ask = await start(sglang, priority_scheduling=enabled)
    assert (await ask("/v1/models"))["data"][0]["owned_by"] == "sglang"
    assert (await ask("/server_info"))["enable_priority_scheduling"] is enabled
    tokens = (await ask("/tokenize", ASK))["tokens"]
    assert (await ask("/v1/detokenize", {"tokens": tokens}))["text"].startswith("system")
    await ask(CHAT, ASK | {"priority": -5})
    assert ask.app[sglang.PRIORITIES] == [(CHAT, -5 if enabled else None)]


@pytest.mark.parametrize("flavour", ["ollama", "tensorrt"])
async def test_plain_engines_give_chat_logprobs_and_nothing_more(start, flavour):
    ask = await start(plain, flavour=flavour)
    whole, chunks = await ask(CHAT, ASK | LOGPROBS), await ask(CHAT, ASK | LOGPROBS | STREAM)
    assert text(whole) == text(chunks) == text(await ask(CHAT, ASK))
    assert entries(whole) == entries(chunks) != []
    assert chunks[-1]["usage"] == whole["usage"]
    assert not any("usage" in chunk for chunk in await ask(COMPLETIONS, PROMPT | {"stream": True}))
    await ask("/tokenize", ASK, 404)


async def test_ollama_ignores_what_it_lacks(start):
    ask = await start(plain, flavour="ollama")
    [choice] = choices(await ask(COMPLETIONS, PROMPT | {"logprobs": 3, "return_token_ids": True, "n": 2}))
    assert choice.keys() == {"text", "index", "finish_reason"}


async def test_tensorrt_refuses_what_it_lacks(start):
    ask = await start(plain, flavour="tensorrt", top_logprobs=False)
    await ask(CHAT, ASK | {"return_token_ids": True}, 400)
    await ask(CHAT, ASK | LOGPROBS, 400)
    assert (await ask(COMPLETIONS, PROMPT | {"logprobs": 1}, 400))["object"] == "error"
