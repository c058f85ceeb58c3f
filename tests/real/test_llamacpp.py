import pytest

from tests.real.traffic import (
    BLOCK_EACH,
    assert_audit_is_invisible,
    assert_caught_and_withheld,
    assert_honest,
    through_proxy,
)

pytestmark = pytest.mark.llamacpp


def test_f32_against_f32_is_clean(tmp_path, llamacpp_f32, llamacpp_f32_twin):
    assert_honest(*through_proxy(tmp_path, llamacpp_f32_twin, llamacpp_f32))


def test_q4_against_f32_is_withheld(tmp_path, llamacpp_q4, llamacpp_f32):
    assert_caught_and_withheld(*through_proxy(tmp_path, llamacpp_q4, llamacpp_f32, *BLOCK_EACH))


def test_the_client_cannot_tell_that_it_was_sampled(tmp_path, llamacpp_f32):
    assert_audit_is_invisible(tmp_path, llamacpp_f32)
