import numpy as np
import pytest

from driftgate.lab import Faults
from driftgate.lab.llama import Llama
from driftgate.lab.sampling import Sampler, Sampling

TARGET, DRAFT = np.array([0.5, 0.3, 0.15, 0.05]), np.array([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("settings", "faults", "odds"),
    [
        ({}, Faults(), TARGET),
        ({"temperature": 0.5, "top_k": 3}, Faults(), TARGET**2 * [1, 1, 1, 0]),
        ({}, Faults(biased_acceptance=True), DRAFT),
    ],
)
def test_verified_drafts_follow_the_target_unless_acceptance_is_biased(settings, faults, odds):
    sampler = Sampler(Sampling(seed=0, **settings), [], faults)
    draws = [sampler.draw(np.log(TARGET), draft=sampler.propose(np.log(DRAFT))) for _ in range(2000)]
    assert np.bincount(draws, minlength=4) / 2000 == pytest.approx(odds / odds.sum(), abs=0.03)


@pytest.mark.parametrize("config", [{"speculative": True}, {"faults": Faults(biased_acceptance=True)}])
async def test_speculation_saves_passes_and_keeps_greedy_replies_and_logprobs(
    lab, start, config, monkeypatch
):
    other = await start(**config)
    assert await other.choice(logprobs=True) == await lab.choice(logprobs=True)

    passes, forward = [], Llama.forward
    monkeypatch.setattr(Llama, "forward", lambda self, batch: passes.append(1) or forward(self, batch))
    reply = await other.chat(logprobs=True, temperature=1.5, seed=0, max_tokens=60, ignore_eos=True)
    tokens, content = reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["content"]
    assert len(passes) < len(tokens) == 60
    rows = (await lab.score(reply["prompt_token_ids"] + tokens))[-60:]
    scored = [row[str(token)]["logprob"] for row, token in zip(rows, tokens, strict=True)]
    assert [entry["logprob"] for entry in content] == pytest.approx(scored, abs=1e-5)
