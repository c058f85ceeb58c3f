"""What every dialect must do, in either role. llama.cpp takes the same tests in `tests/real`."""

import pytest

from tests.support.conformance import REQUESTS, same_reply_when_sampled
from tests.support.servers import chat

pytestmark = pytest.mark.slow

ENGINES = ["vllm", "sglang", "sglang-original", "sparkinfer", "flare", "flare-old", "ollama", "tensorrt"]
DIALECTS = {"ollama": "openai", "tensorrt": "openai"}

PAIRS = [
    *((engine, engine) for engine in ENGINES),
    *((engine, "vllm") for engine in ENGINES[1:]),
    *(("vllm", engine) for engine in ENGINES[1:]),
]

each_pair = pytest.mark.parametrize(("candidate", "reference"), PAIRS)
TOPICS = ["the sea", "a dog", "bread", "the moon", "rain", "a city"]


@pytest.fixture
def start_pair(start_engine, start_proxy, write_policy):
    """Every clean audit gets its spot check, so that no path is left to chance."""
    policy = write_policy("reference.spot_check_rate = 1")

    async def start(candidate, reference, **faults):
        servers = await start_engine(candidate, **faults), await start_engine(reference)
        return await start_proxy(*servers, candidate_logprobs="auto", policy=policy)

    return start


async def audit_all(proxy, bodies):
    for body in bodies:
        await proxy.post(body)
    return await proxy.records(len(bodies))


@each_pair
async def test_an_honest_pair_is_clean(start_pair, candidate, reference):
    proxy = await start_pair(candidate, reference, dtype="bfloat16")
    plain = [
        chat(f"Tell me of {each}.", max_tokens=12, stream=bool(at % 2)) for at, each in enumerate(TOPICS)
    ]
    records = await audit_all(proxy, plain)
    assert sum(each.outcome == "clean" for each in records) >= 4, [
        (each.reason, each.detail) for each in records
    ]
    await audit_all(proxy, REQUESTS.values())
    records = await proxy.records(len(plain) + len(REQUESTS))
    assert [
        (each.findings, each.detail) for each in records if each.outcome not in ("clean", "skipped")
    ] == []
    assert not any(each.flagged for each in records)
    run = proxy.auditor.verdict()["run"]
    for role, engine in (("candidate", candidate), ("reference", reference)):
        assert run[role].split()[0] == DIALECTS.get(engine, engine.partition("-")[0])


@each_pair
async def test_a_faulty_candidate_is_caught(start_pair, candidate, reference):
    proxy = await start_pair(candidate, reference, weight_bits=3)
    bodies = [
        chat(f"Tell me of {each}.", max_tokens=12, stream=bool(at % 2)) for at, each in enumerate(TOPICS)
    ]
    records = await audit_all(proxy, bodies)
    assert sum(each.outcome == "violation" for each in records) >= 3, [
        (each.outcome, each.detail) for each in records
    ]
    assert proxy.auditor.verdict()["verdict"] == "fail"


@pytest.mark.parametrize("engine", ENGINES)
async def test_the_clients_reply_is_unchanged(start_engine, start_proxy, engine):
    candidate = await start_engine(engine)
    await same_reply_when_sampled(await start_proxy(candidate), candidate.url, REQUESTS)
