"""Each fault of the serving path shows on the traffic that it needs, and on no other."""

import asyncio

import pytest

from driftgate.lab import Faults

CJK = {"logit_bias": {"228": 100, "189": 80, "160": 60}, "repetition_penalty": 1000, "max_tokens": 3}


def logprobs(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


async def test_stale_blocks_spoil_cache_hits_only(lab):
    honest = await lab.choice(logprobs=True)
    lab.engine.faults = Faults(stale_blocks=True)
    assert await lab.choice(logprobs=True) == honest
    assert await lab.choice(logprobs=True) != honest
    assert await lab.choice(logprobs=True, cache_salt="cold") == honest
    lab.engine.faults = Faults()
    assert await lab.choice(logprobs=True) == honest


async def test_a_batch_leak_spares_a_lone_request(lab):
    several = {"n": 2, "temperature": 1, "seed": 0, "logprobs": True}
    honest = await lab.choice(logprobs=True), await lab.choice(**several)
    lab.engine.faults = Faults(batch_leak=True)
    batched, _ = await asyncio.gather(lab.choice(logprobs=True), lab.choice("Why?", ignore_eos=True))
    assert batched != honest[0]
    assert (await lab.choice(logprobs=True), await lab.choice(**several)) == honest


@pytest.mark.parametrize("config", [{}, {"dtype": "bfloat16", "speculative": True}])
async def test_an_overflow_gives_nan_and_one_token(start, config):
    lab = await start(**config)
    fields = {"temperature": 1, "top_p": 0.9, "seed": 0, "max_tokens": 8}
    honest = await lab.tokens(**fields)
    lab.engine.faults = Faults(nan_after=3)
    assert await lab.tokens(**fields) == honest[:3] + [0] * 5
    _, *chunks = await lab.chat(stream=True, logprobs=True, top_logprobs=2, **fields)
    assert [logprobs(chunk["choices"][0]) == [None] for chunk in chunks] == [False] * 3 + [True] * 5
    response = await lab.client.post("/v1/completions", json={"prompt": "The", "logprobs": 1, **fields})
    assert response.status == 400
    assert "not JSON compliant: nan" in await response.text()


async def test_a_stuck_sampler_repeats_its_fourth_token(lab):
    honest = await lab.tokens(temperature=1, seed=0)
    lab.engine.faults = Faults(stuck_token=True)
    assert await lab.tokens(temperature=1, seed=0) == honest[:4] + honest[3:4] * 20


async def test_a_doubled_bos_is_in_chat_prompts_only(lab):
    prompt = (await lab.chat(max_tokens=1))["prompt_token_ids"]
    lab.engine.faults = Faults(double_bos=True)
    reply = await lab.chat(max_tokens=1)
    assert reply["prompt_token_ids"] == prompt[:1] + prompt
    assert reply["usage"]["prompt_tokens"] == len(prompt) + 1
    assert (await lab.complete(prompt, max_tokens=1))["usage"]["prompt_tokens"] == len(prompt)


@pytest.mark.parametrize(
    ("fault", "asked", "applied"),
    [
        ("force_greedy", {"temperature": 1}, {"temperature": 0}),
        ("ignore_temperature", {"temperature": 0.3}, {"temperature": 1}),
        ("ignore_top_k", {"temperature": 1, "top_k": 2}, {"temperature": 1}),
        ("ignore_top_p", {"temperature": 1, "top_p": 0.5}, {"temperature": 1}),
    ],
)
async def test_a_sampler_fault_serves_other_settings(lab, fault, asked, applied):
    greedy, wanted, other = [await lab.choice(seed=0, logprobs=True, **each) for each in ({}, asked, applied)]
    lab.engine.faults = Faults(**{fault: True})
    assert await lab.choice(seed=0, logprobs=True, **asked) == other != wanted
    assert await lab.choice(logprobs=True) == greedy


async def test_an_ignored_end_token_leaves_other_endings(lab):
    lab.engine.faults = Faults(ignore_eos_token=True)
    choice = await lab.choice(logit_bias={lab.tokenizer.eos: 100}, max_tokens=3)
    assert (choice["token_ids"], choice["finish_reason"]) == ([lab.tokenizer.eos] * 3, "length")
    assert (await lab.choice(stop=" "))["finish_reason"] == "stop"


async def test_an_early_stop_has_no_cause(lab):
    honest = await lab.tokens()
    lab.engine.faults = Faults(early_stop=True)
    choice = await lab.choice()
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (honest[:8], "stop", None)
    assert (await lab.choice(max_tokens=8))["finish_reason"] == "length"


async def test_only_a_stop_string_that_spans_tokens_is_missed(lab):
    free = await lab.tokens()
    lab.engine.faults = Faults(missed_stop=True)
    assert await lab.tokens(stop=lab.tokenizer.decode(free[:2])) == free
    assert await lab.tokens(stop=lab.tokenizer.decode(free[:1])) == free[:1]


async def test_split_utf8_spares_ascii(lab):
    honest = await lab.choice()
    reply = await lab.chat(**CJK, n=8, temperature=1, seed=0)
    assert {choice["message"]["content"] for choice in reply["choices"]} == {"你"}
    lab.engine.faults = Faults(split_utf8=True)
    assert (await lab.choice(**CJK))["message"]["content"] == "\ufffd" * 3
    assert await lab.choice() == honest


async def test_spaces_are_dropped_in_streams_only(lab):
    honest = (await lab.choice())["message"]["content"]
    lab.engine.faults = Faults(drop_spaces=True)
    streamed = "".join(delta["content"] for delta in await lab.deltas())
    assert streamed != honest == (await lab.choice())["message"]["content"]
    assert streamed.replace(" ", "") == honest.replace(" ", "")


async def test_an_adapter_is_another_model_until_it_is_misrouted(lab, start):
    base, both = await lab.choice(logprobs=True), await start(adapter="poet")
    cards = (await (await both.client.get("/v1/models")).json())["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("lab", None), ("poet", "lab")]
    assert await both.choice(logprobs=True) == base
    reply = await both.chat(model="poet", logprobs=True)
    assert (reply["model"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == ("poet", 0)
    together = await asyncio.gather(*(both.choice(model=name, logprobs=True) for name in ("poet", "lab")))
    assert together[0] == reply["choices"][0] != together[1] == base
    both.engine.faults = Faults(wrong_adapter=True)
    assert await both.choice(model="poet", logprobs=True) == base


async def test_zeroed_logprobs_leave_the_tokens(lab):
    honest = await lab.choice(logprobs=True)
    lab.engine.faults = Faults(zero_logprobs=True)
    zeroed = await lab.choice(logprobs=True)
    assert (zeroed["token_ids"], logprobs(zeroed)) == (honest["token_ids"], logprobs(honest)[:1] + [0] * 23)


async def test_shifted_logprobs_come_one_position_late(lab):
    async def served():
        choice = (await lab.complete("The sea", logprobs=1, ignore_eos=True))["choices"][0]
        return choice["text"], [max(top.values()) for top in choice["logprobs"]["top_logprobs"]]

    text, best = await served()
    lab.engine.faults = Faults(shifted_logprobs=True)
    assert await served() == (text, best[:1] + best[:-1])
