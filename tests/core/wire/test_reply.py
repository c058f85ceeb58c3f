import pytest

from driftgate.core.evidence import AuditError
from driftgate.core.wire.reply import parts_by_choice, usage


@pytest.mark.parametrize("number", [-1, 2**64, 1e308])
def test_a_count_or_an_index_that_no_record_could_hold_is_refused(number):
    for name in ("prompt_tokens", "completion_tokens"):
        with pytest.raises(ValueError, match="not a count"):
            usage([{"usage": {"prompt_tokens": 1, "completion_tokens": 1, name: number}}])
    with pytest.raises(ValueError, match="not a count"):
        parts_by_choice([{"choices": [{"index": number, "finish_reason": "stop"}]}])


@pytest.mark.parametrize("reason", [True, 2**64, ["stop"], {"type": "abort"}])
def test_a_finish_reason_must_be_a_string(reason):
    with pytest.raises(AuditError) as raised:
        parts_by_choice([{"choices": [{"finish_reason": reason}]}])
    assert raised.value.reason == "candidate_bad_reply"
