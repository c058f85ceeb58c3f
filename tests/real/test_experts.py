"""granite-3.1-1b-a400m-instruct, a mixture of experts, under the policy that doctor recommends."""

import pytest

from driftgate.core.policy import load_policy
from driftgate.core.verdict import Tally
from tests.real.gguf_model import GRANITE
from tests.real.llamacpp_server import llamacpp
from tests.real.traffic import TOPICS, chat, through_proxy
from tests.real.vllm_server import vllm

pytestmark = pytest.mark.vllm

ASKS = (
    "Give the history of {}.", "Why do people like {}?", "Write a letter about {}.", "Compare {} with trees.",
    "Write an advert for {}.", "Write a SQL query about {}.", "Describe {} in German.", "Ask me about {}.",
)  # fmt: skip


def requests(count):
    """None of these prompts was used to fit the policy."""
    asks = [ask.format(topic) for topic in TOPICS for ask in ASKS][:count]
    brief = [{"role": "system", "content": "Be helpful."}]
    bodies = (chat(ask, max_tokens=32, temperature=0.8 * (at % 2), seed=at) for at, ask in enumerate(asks))
    return [body | {"messages": brief + body["messages"]} for body in bodies]


def test_honest_bfloat16_has_no_violation(tmp_path, vllm_granite_twin):
    with vllm("bfloat16", model=GRANITE) as candidate:
        _, records = through_proxy(
            tmp_path, candidate, vllm_granite_twin, "--policy", "moe", requests=requests(200)
        )
    capped = sorted(record.choices[0].measures["kl"]["capped"] for record in records)
    print(f"capped KL: a median of {capped[len(capped) // 2]:.4f}, and at most {capped[-1]:.4f}")
    assert [(each.outcome, each.findings) for each in records if each.outcome != "clean"] == []


@pytest.mark.llamacpp
def test_a_4_bit_build_fails(tmp_path, vllm_granite_twin):
    with llamacpp("Q4_K_M", model=GRANITE) as candidate:
        _, records = through_proxy(
            tmp_path, candidate, vllm_granite_twin, "--policy", "moe", requests=requests(8)
        )
    tally = Tally(load_policy("moe"))
    for record in records:
        tally.add(record)
    print(f"failed after {tally.fail.slices['all'].shown_at} audits")
    assert tally.fail.failed
    assert "kl" in {finding.check for record in records for finding in record.findings}
