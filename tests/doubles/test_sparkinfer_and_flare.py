"""The quirks that the doubles of sparkinfer and Flare must keep."""

import aiohttp
import msgspec
import pytest

from tests.doubles import flare, sparkinfer
from tests.doubles.flare import MESSAGES, RESPONSES
from tests.doubles.lab_client import CHAT, COMPLETIONS, tokenizer

TURNS = [{"role": "user", "content": "Tell a story."}]
ASK = {"messages": TURNS, "max_tokens": 8}
RAW = {"prompt": "The fox", "max_tokens": 8}
INPUT = {"input": "Tell a story.", "max_output_tokens": 8}
LOGPROBS = {"logprobs": True, "top_logprobs": 3}
INCLUDE = {"include": ["message.output_text.logprobs"], "top_logprobs": 3}
AS_IDS = {"return_tokens_as_token_ids": True}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture
def start(start_lab, listen, stack):
    """Returns a function that posts a body, or gets without one. A stream comes back as a list."""

    async def start(double, **options):
        url = await listen(double.create_app((await start_lab()).url, **options))
        session = aiohttp.ClientSession(url, headers={"anthropic-version": "2023-06-01"})
        await stack.enter_async_context(session)

        async def call(path, body=None, status=200, **fields):
            sending = session.get(path) if body is None else session.post(path, json=body | fields)
            async with sending as response:
                text = await response.text()
            assert response.status == status, text
            if response.content_type == "application/json":
                return msgspec.json.decode(text)
            assert text.endswith("data: [DONE]\n\n") == (path != RESPONSES)
            return [msgspec.json.decode(line[6:]) for line in text.split("\n") if line.startswith("data: {")]

        return call

    return start


def choices(chunks):
    return [choice for chunk in chunks for choice in chunk["choices"]]


def entries(*bodies):
    return [entry for at in choices(bodies) for entry in (at.get("logprobs") or {}).get("content", ())]


def text(body):
    return body["choices"][0]["message"]["content"]


async def test_sparkinfer_is_greedy_by_default_and_gives_ids_only_on_entries(start):
    call = await start(sparkinfer)
    assert (await call("/v1/models"))["data"][0]["owned_by"] == "sparkinfer"
    assert (await call("/v1/info"))["max_context"] == 4096
    body = await call(CHAT, ASK | LOGPROBS, return_token_ids=True)
    assert "token_ids" not in str(body)
    assert all(at["token_id"] == at["top_logprobs"][0]["token_id"] for at in entries(body))
    assert [text(body)] * 2 == [at["message"]["content"] for at in choices([await call(CHAT, ASK, n=2)])]
    assert (await call("/v1/tokenize", ASK))["tokens"] == body["usage"]["prompt_tokens"]
    chunks = await call(CHAT, ASK | LOGPROBS, stream=True)
    assert entries(*chunks) == entries(body)
    assert chunks[-1]["usage"]["completion_tokens"] == 8
    await call(CHAT, {"messages": [TURNS[0] | {"mood": "calm"}]}, 400)


async def test_sparkinfer_completions_take_and_give_no_ids(start):
    call = await start(sparkinfer)
    await call(COMPLETIONS, RAW, 400, prompt=[1, 2])
    [whole] = choices([await call(COMPLETIONS, RAW, logprobs=2)])
    assert whole["logprobs"].keys() == {"tokens", "token_logprobs", "top_logprobs", "text_offset"}
    streamed = choices(await call(COMPLETIONS, RAW, logprobs=0, stream=True))
    assert "".join(at["delta"].get("text", "") for at in streamed) == whole["text"]
    assert not any(at["logprobs"] for at in streamed)


async def test_sparkinfer_leaves_entries_out(start):
    call = await start(sparkinfer)
    ask = ASK | LOGPROBS
    ended = await call(CHAT, ask, logit_bias={str(tokenizer().eos): 100})
    assert (entries(ended), ended["usage"]["completion_tokens"]) == ([], 1)
    full = entries(await call(CHAT, ask))
    stop = full[2]["token"] + full[3]["token"]
    assert entries(await call(CHAT, ask, stop=stop)) == full[:3]
    chunks = await call(CHAT, ask, stop=stop, stream=True)
    assert entries(*chunks) == full[:4]
    assert choices([await call(CHAT, ask, tools=TOOLS)])[0]["logprobs"] is None
    ask |= {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}}
    assert choices([await call(CHAT, ask)])[0]["logprobs"] == {"content": []}
    assert all(at["logprobs"] is None for at in choices(await call(CHAT, ask, stream=True)))


@pytest.mark.parametrize("broken", [False, True])
async def test_sparkinfer_scores_what_it_generated(start, broken):
    call = await start(sparkinfer, broken_scalars=broken)
    made = entries(await call(CHAT, ASK | LOGPROBS))
    ask = {"messages": TURNS, "completion_token_ids": [at["token_id"] for at in made]}
    score = await call("/v1/score", ask, top_logprobs=1)
    for entry, scalar, [top] in zip(made, score["logprobs"], score["top_logprobs"], strict=True):
        assert top["logprob"] == pytest.approx(entry["logprob"], abs=1e-4)
        assert 14 <= round(top["logprob"] - scalar) <= 25 if broken else top["logprob"] == scalar
    assert "top_logprobs" not in await call("/v1/score", ask)
    await call("/v1/score", ask, 400, completion="both")
    await call("/v1/score", {"prompt": [1, 2], "completion": "ids"}, 400)


async def test_flare_clamps_sampling_and_fixes_the_seed(start):
    call = await start(flare)
    seed = (await call("/v1/models"))["data"][0]["flare"]["sampling_defaults"]["seed"]
    ask = ASK | {"max_tokens": 24, "temperature": 0, "top_k": 1, "model": "any"}
    cold = text(await call(CHAT, ask))
    assert cold == text(await call(CHAT, ask | LOGPROBS, temperature=0.7, top_k=20, seed=seed))
    assert cold != text(await call(CHAT, ask, seed=seed + 1))
    await call(CHAT, ASK, 400, logit_bias={})
    await call(CHAT, ASK, 400, n=2)


async def test_flare_streams_ids_and_logprobs_in_chunks_of_their_own(start):
    call = await start(flare)
    ask = ASK | LOGPROBS | {"return_token_ids": True}
    whole, chunks = await call(CHAT, ask), await call(CHAT, ask, stream=True)
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    assert chunks[-1]["usage"] == whole["usage"]
    assert entries(*chunks) == entries(whole)
    assert [at["token_ids"][0] for at in choices(chunks) if "token_ids" in at] == choices([whole])[0][
        "token_ids"
    ]
    kept = [at for at in choices(chunks) if at["delta"] or at["finish_reason"]]
    assert kept == choices(await call(CHAT, ASK, stream=True))
    await call(COMPLETIONS, RAW, 400, return_token_ids=True)


async def test_flare_has_ids_but_no_entries_for_what_ends_a_reply(start):
    call = await start(flare)
    ask = ASK | LOGPROBS | {"return_token_ids": True}
    ended = await call(CHAT, ask, max_tokens=1000)
    ids, full = choices([ended])[0]["token_ids"], entries(ended)
    assert (ids[-1], len(full)) == (tokenizer().eos, len(ids) - 1)
    for stop, kept in (
        (full[2]["token"] + full[3]["token"], 2),
        (full[2]["token"][1:] + full[3]["token"], 3),
    ):
        assert entries(await call(CHAT, ask, stop=stop)) == full[:kept]
        assert entries(*await call(CHAT, ask, stop=stop, stream=True)) == full[:kept]


async def test_flare_lists_chosen_ids_in_order_with_exact_bytes(start):
    call, old = await start(flare), await start(flare, old_package=True)
    chosen = {"logprob_token_ids": [228, 7, 228]}
    [first, *_] = entries(await call(CHAT, ASK | LOGPROBS | AS_IDS | chosen))
    assert [at["token"] for at in first["top_logprobs"]] == ["token_id:228", "token_id:7", first["token"]]
    assert first["top_logprobs"][0]["bytes"] == [228]
    await old(CHAT, ASK | LOGPROBS | chosen, 400)
    await call(CHAT, ASK | chosen, 400)
    assert (await call(MESSAGES, ASK | chosen, 400))["type"] == "error"
    assert (await call(MESSAGES, ASK))["content"][0]["text"] == text(await old(CHAT, ASK))


async def test_flare_scores_prompts_only_if_exported(start):
    call, plain = await start(flare), await start(flare, prompt_logprobs=False)
    ask = {"prompt": [300, 7, 301], "max_tokens": 0, "prompt_logprobs": 2}
    rows = choices([await call(COMPLETIONS, ask)])[0]["prompt_logprobs"]
    assert (rows[0], len(rows), list(rows[1])[2]) == (None, 3, "7")
    chat = await call(CHAT, ASK, prompt_logprobs=0, return_token_ids=True)
    assert [int(*row) for row in chat["prompt_logprobs"][1:]] == chat["prompt_token_ids"][1:]
    await plain(COMPLETIONS, ask, 400)
    await call(COMPLETIONS, ask, 400, stream=True)
    echo = RAW | {"echo": True, "logprobs": 1}
    streamed = [
        at["logprobs"] for at in choices(await call(COMPLETIONS, echo, stream=True)) if at["logprobs"]
    ]
    whole = choices([await call(COMPLETIONS, echo)])[0]["logprobs"]
    assert {key: [value for part in streamed for value in part[key]] for key in whole} == whole


async def test_flare_responses_gain_keys_but_no_events(start):
    call = await start(flare)
    expected = entries(await call(CHAT, ASK | LOGPROBS))
    assert (await call(RESPONSES, INPUT | INCLUDE))["output"][0]["content"][0]["logprobs"] == expected
    bare, asked = (
        await call(RESPONSES, INPUT, stream=True),
        await call(RESPONSES, INPUT | INCLUDE, stream=True),
    )
    assert "logprobs" not in str(bare)
    assert [(at["type"], at.get("delta")) for at in bare] == [(at["type"], at.get("delta")) for at in asked]
    assert [entry for at in asked if "delta" in at for entry in at["logprobs"]] == expected
    assert (asked[-1]["type"], asked[-1]["sequence_number"]) == ("response.incomplete", len(asked) - 1)
