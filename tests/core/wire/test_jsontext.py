import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driftgate.core.wire.jsontext import dump, dump_quickly, parse_for_editing

TEXT = st.text(st.characters() | st.sampled_from("\ud800\u2028\0"), max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**40), 10**40) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


def assert_kept(data):
    value, write = parse_for_editing(data)
    assert repr(value) == repr(json.loads(write(value))) == repr(json.loads(data))


@given(st.dictionaries(TEXT, VALUES, max_size=3))
def test_whichever_parser_takes_it_every_value_is_kept(value):
    assert_kept(json.dumps(value).encode())


@pytest.mark.parametrize(
    "value", [b"1e999", b"-0", b"-0.0", b"1e-400", b'1, "b": 2, "a": 3', b'"\xed\xa0\x80"']
)
def test_spellings_that_python_does_not_write(value):
    assert_kept(b'{"a": %b}' % value)


@pytest.mark.parametrize("data", [b"[]", b"{", b"", b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}"])
def test_anything_else_is_no_object(data):
    assert parse_for_editing(data)[0] is None


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "odd", [0, 2**70, math.nan, "\ud800", "x" * 2000 + '"logprobs'], ids=lambda odd: ascii(odd)[:9]
)
def test_a_large_reply_is_edited_around_its_logprobs(odd, indent):
    part = {"logprobs": [{"logprob": -0.5}] * 20_000, "odd": odd}
    reply = {"response": {"output": [{"content": [part, {"logprobs": []}]}]}}
    value, write = parse_for_editing(json.dumps(reply, indent=indent).encode())
    long, short = value["response"]["output"][0]["content"]
    needs_the_lenient_parser = odd in (math.nan, "\ud800")
    assert isinstance(long["logprobs"], list) == needs_the_lenient_parser
    assert (bool(long["logprobs"]), short["logprobs"]) == (True, [])
    assert json.dumps(json.loads(written := write(value))) == json.dumps(reply)
    assert b"\n" not in written


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), None, "\ud83d", 10**30, 1e-7, "null", "é\u2028"])
def test_the_quick_writer_keeps_every_value(odd):
    assert dump(json.loads(dump_quickly({"b": [odd], "a": 1}))) == dump({"b": [odd], "a": 1})
