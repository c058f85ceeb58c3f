import numpy as np
import pytest

from driftgate.lab import Faults


@pytest.fixture
async def forced(lab):
    """A prompt followed by its greedy reply of 24 tokens."""
    reply = await lab.chat(ignore_eos=True)
    return reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]


def actual(rows):
    """Each token's own logprob, by position."""
    return np.array([next(iter(row.values()))["logprob"] if row else 0 for row in rows])


def best(rows):
    return [min(row, key=lambda token: row[token]["rank"]) for row in rows[1:]]


@pytest.mark.parametrize("faults", [Faults(weight_bits=4), Faults(kv_bits=4), Faults(rope_base=1e4)])
async def test_a_faulty_model_agrees_with_itself_and_looks_like_the_honest_one(lab, start, faults):
    faulty = await start(faults=faults)
    reply = await faulty.chat(logprobs=True, ignore_eos=True)
    tokens = reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]
    served = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert served == pytest.approx(actual(await faulty.score(tokens))[-24:], abs=1e-5)
    assert np.abs(served - actual(await lab.score(tokens))[-24:]).mean() > 0.05
    assert reply["system_fingerprint"] == (await lab.chat(max_tokens=1))["system_fingerprint"]


async def test_a_late_rope_fault_spares_earlier_positions(lab, start, forced):
    faulty = await start(faults=Faults(rope_base=1e4, rope_from=30))
    gaps = np.abs(actual(await faulty.score(forced)) - actual(await lab.score(forced)))
    assert np.flatnonzero(gaps > 1e-4)[0] == 31


async def test_the_offset_waits_for_its_request_count_and_keeps_the_argmax(start, forced):
    lab = await start(faults=Faults(scoring_offset_after=2))
    honest = await lab.score(forced)
    assert await lab.score(forced) == honest
    broken = await lab.score(forced)
    gaps = actual(honest) - actual(broken)
    assert list(np.flatnonzero(gaps)) == list(range(len(forced) - 24, len(forced) - 16))
    assert all(20 <= gap <= 30 for gap in gaps[-24:-16])
    assert best(broken) == best(honest)


async def test_without_an_assistant_header_the_offset_starts_16_from_the_end(lab):
    prompt = list(range(40, 90))
    honest = await lab.score(prompt)
    lab.engine.faults = Faults(scoring_offset_after=0)
    assert list(np.flatnonzero(actual(honest) - actual(await lab.score(prompt)))) == list(range(34, 42))


async def test_shifted_rows_hold_the_next_positions_distribution(lab, forced):
    honest = await lab.score(forced)
    lab.engine.faults = Faults(scoring_shift=True)
    shifted = await lab.score(forced)
    assert best(shifted)[:-1] == best(honest)[1:]
    assert [int(next(iter(row))) for row in shifted[1:]] == forced[1:]


async def test_an_ignored_salt_gives_cache_hits_and_wrong_rows_for_them(lab, forced):
    honest = await lab.score(forced)
    lab.engine.faults = Faults(ignore_salt=True)
    reply = await lab.complete(forced, max_tokens=1, prompt_logprobs=5, cache_salt="never used")
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    gaps = np.abs(actual(honest) - actual(reply["choices"][0]["prompt_logprobs"]))
    assert cached == (len(forced) - 1) // 16 * 16
    assert list(np.flatnonzero(gaps > 1e-4)) == list(range(1, cached + 1))


@pytest.mark.parametrize(
    "faults", [Faults(scoring_offset_after=0), Faults(scoring_shift=True), Faults(ignore_salt=True)]
)
async def test_a_scoring_fault_leaves_generation_right_and_can_be_cured(lab, forced, faults):
    generated, scored = await lab.chat(logprobs=True), await lab.score(forced)
    lab.engine.faults = faults
    assert (await lab.chat(logprobs=True))["choices"] == generated["choices"]
    assert await lab.score(forced) != scored
    lab.engine.faults = Faults()
    assert await lab.score(forced) == scored


async def test_switching_a_model_fault_leaves_no_states_of_the_old_model_in_the_cache(lab, start):
    honest = await lab.chat(logprobs=True)
    lab.engine.faults = Faults(weight_bits=4)
    born_faulty = await start(faults=Faults(weight_bits=4))
    assert (await lab.chat(logprobs=True))["choices"] == (await born_faulty.chat(logprobs=True))["choices"]
    lab.engine.faults = Faults()
    assert (await lab.chat(logprobs=True))["choices"] == honest["choices"]


async def test_flattening_schemas_leaves_a_tool_that_has_none_alone(lab, start):
    faulty, tools = await start(faults=Faults(flatten_schemas=True)), [{"type": "function"}]
    prompts = [(await each.chat(tools=tools))["prompt_token_ids"] for each in (lab, faulty)]
    assert prompts[0] == prompts[1]
