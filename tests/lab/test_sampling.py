import asyncio

import numpy as np
import pytest

from driftgate.lab.sampling import Sampler, Sampling

LOGITS = np.log([0.5, 0.3, 0.15, 0.05])


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [50, 30, 15, 5]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [2500, 900, 225, 25]),
        ({"top_k": 3}, [50, 30, 15, 0]),
        ({"top_p": 0.6}, [50, 30, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.2}, [50, 30, 15, 0]),
        ({"logit_bias": {3: np.log(10)}}, [50, 30, 15, 50]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution_asked_for(settings, odds):
    sampler = Sampler(Sampling(seed=0, **settings), prompt=[])
    shares = np.bincount([sampler.draw(LOGITS) for _ in range(1500)], minlength=4) / 1500
    assert shares == pytest.approx(np.divide(odds, sum(odds)), abs=0.035)
    assert list(shares > 0) == [odd > 0 for odd in odds]


@pytest.mark.parametrize(
    ("settings", "drawn"),
    [
        ({"presence_penalty": 0.6}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.3}, [0, 0, 1, 0]),
        ({"repetition_penalty": 3}, [1, 2, 0, 0]),
    ],
    ids=str,
)
def test_only_the_repetition_penalty_counts_the_prompt(settings, drawn):
    sampler = Sampler(Sampling(temperature=0, **settings), prompt=[0])
    assert [sampler.draw(LOGITS) for _ in drawn] == drawn


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_a_seed_repeats_whatever_the_batch_cache_or_logprob_fields(start, dtype):
    lab = await start(dtype=dtype)
    seeded = {"temperature": 1, "seed": 11, "ignore_eos": True}
    alone = await lab.tokens(**seeded)
    *_, other_seed, unseeded, batched = await asyncio.gather(
        *(lab.tokens(f"Another question, number {number}") for number in range(4)),
        lab.tokens(**seeded | {"seed": 12}),
        lab.tokens(**seeded | {"seed": None}),
        lab.tokens(**seeded, logprobs=True, top_logprobs=20),
    )
    assert batched == alone
    assert alone not in (other_seed, unseeded)


async def test_logprobs_stay_raw_under_every_transform(lab):
    transforms = {"temperature": 0.5, "top_k": 3, "frequency_penalty": 1, "repetition_penalty": 1.5}
    reply = await lab.chat(logprobs=True, logit_bias={ord("."): 3}, seed=0, **transforms)
    tokens, content = reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["content"]
    rows = (await lab.score(reply["prompt_token_ids"] + tokens))[-len(tokens) :]
    scored = [row[str(token)]["logprob"] for row, token in zip(rows, tokens, strict=True)]
    assert [entry["logprob"] for entry in content] == pytest.approx(scored, abs=1e-5)
