import pytest

from tests.real.traffic import (
    BLOCK_EACH,
    assert_audit_is_invisible,
    assert_caught_and_withheld,
    assert_honest,
    through_proxy,
)

pytestmark = pytest.mark.vllm


def test_bfloat16_against_float32_is_clean_at_one_call_a_choice(tmp_path, vllm_bf16, vllm_f32):
    replies, records = through_proxy(tmp_path, vllm_bf16, vllm_f32)
    assert_honest(replies, records)
    clean = [record for record in records if record.outcome == "clean"]
    probed = sum(record.cost.probes > 0 for record in clean)
    print(f" {probed} of {len(clean)} clean audits were also probed")
    assert [record.cost.scoring_calls for record in clean] == [len(record.choices) for record in clean]
    assert probed <= 6


def test_llamacpp_f32_against_vllm_is_clean(tmp_path, llamacpp_f32, vllm_f32):
    assert_honest(*through_proxy(tmp_path, llamacpp_f32, vllm_f32))


def test_vllm_against_llamacpp_f32_is_clean(tmp_path, llamacpp_f32, vllm_f32):
    assert_honest(*through_proxy(tmp_path, vllm_f32, llamacpp_f32))


def test_llamacpp_q4_against_vllm_is_withheld(tmp_path, llamacpp_q4, vllm_f32):
    assert_caught_and_withheld(*through_proxy(tmp_path, llamacpp_q4, vllm_f32, *BLOCK_EACH))


def test_the_client_cannot_tell_that_it_was_sampled(tmp_path, vllm_f32):
    assert_audit_is_invisible(tmp_path, vllm_f32)
