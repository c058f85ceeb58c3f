import asyncio

import pytest

from driftgate.engines.llamacpp.slots import Slots

SYSTEM = [1] * 5000
ANN, BOB = SYSTEM + [2] * 20_000, SYSTEM + [3] * 20_000


async def take(slots, salt, prompt):
    async with slots.taken(salt, prompt) as taken:
        return taken


async def test_a_conversation_returns_to_its_slot_and_short_or_cold_calls_spare_it():
    slots = Slots(3)
    assert [await take(slots, "s", each) for each in (ANN, BOB)] == [(0, False), (1, False)]
    assert {await take(slots, salt, prompt) for salt, prompt in [("a", [1]), (None, ANN), (None, ANN)]} == {
        (2, False)
    }
    assert [await take(slots, "s", [*each, 9]) for each in (BOB, ANN)] == [(1, True), (0, True)]


async def test_a_slot_is_not_read_under_another_salt():
    slots = Slots(1)
    assert [(await take(slots, salt, ANN))[1] for salt in ("s", "s", "t", None, None)] == [
        False,
        True,
        *[False] * 3,
    ]


async def test_a_step_waits_for_its_busy_slot_and_another_conversation_does_not():
    slots = Slots(2)
    async with slots.taken("s", ANN):
        later = asyncio.create_task(take(slots, "s", [*ANN, 9]))
        assert (await take(slots, "s", BOB), later.done()) == ((1, False), False)
    assert await later == (0, True)


async def test_short_audits_wait_for_each_other_sooner_than_evict_a_conversation():
    slots = Slots(2)
    await take(slots, "s", ANN)
    async with slots.taken("a", [1]):
        second = asyncio.create_task(take(slots, "b", [1]))
        await asyncio.sleep(0)
    assert await second == (1, False)


async def test_a_slot_whose_first_call_failed_may_still_hold_another_salts_prompt():
    slots = Slots(1)
    with pytest.raises(TimeoutError):
        async with slots.taken("s", ANN):
            raise TimeoutError
    assert await take(slots, "s", ANN) == (0, False)
