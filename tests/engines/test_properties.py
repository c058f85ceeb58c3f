"""Whatever JSON a candidate sends, each dialect ends in evidence or in an error that its callers handle."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.fuzz.mutate import ODD, change
from bench.fuzz.replies import REPLIES, REQUESTS, engine_of, hide, read
from driftgate.core.evidence import AuditError, Unauditable
from driftgate.engines import ENGINES

KEYS = st.sampled_from(
    [
        "choices",
        "delta",
        "logprobs",
        "content",
        "finish_reason",
        "usage",
        "error",
        "response",
        "type",
        "index",
    ]
)
VALUES = st.recursive(
    st.sampled_from(ODD) | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
APIS = st.sampled_from(list(REQUESTS))

every_dialect = pytest.mark.parametrize("dialect", ENGINES)


def hide_and_read(dialect, api, payloads):
    with suppress(Unauditable, AuditError):
        hide(engine_of(dialect), REQUESTS[api], payloads)
    with suppress(Unauditable, AuditError):
        asyncio.run(read(engine_of(dialect), REQUESTS[api], payloads))


@every_dialect
@pytest.mark.parametrize("api", REQUESTS)
async def test_the_undamaged_replies_are_read(dialect, api):
    """Otherwise the damaged ones would all stop at the same early error."""
    hide(engine_of(dialect), REQUESTS[api], REPLIES[api])
    await read(engine_of(dialect), REQUESTS[api], REPLIES[api])


@every_dialect
@settings(max_examples=40)
@given(APIS, st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=2))
def test_arbitrary_json(dialect, api, payloads):
    hide_and_read(dialect, api, payloads)


@every_dialect
@given(APIS, st.integers(1, 3), st.randoms(use_true_random=True))
def test_a_reply_with_a_few_wrong_values(dialect, api, count, rng):
    payloads = json.loads(json.dumps(REPLIES[api]))
    for _ in range(count):
        change(rng.choice(payloads), rng)
    hide_and_read(dialect, api, payloads)


async def test_flare_keeps_the_index_of_its_one_choice():
    (chunk,) = REPLIES["chat"]
    await read(
        engine_of("flare"), REQUESTS["chat"], [chunk | {"choices": [chunk["choices"][0] | {"index": 1}]}]
    )
