"""Finds out by trial which sampler settings are off by default, for a server that does not report them."""

from collections.abc import Awaitable, Callable

from driftgate.core.apis.asked import NEUTRAL_SAMPLER
from driftgate.core.wire.jsontext import Json, without

PROMPT = "The cat and the dog, a bird in a tree. It is of the sea, and to the sky it was a"
"""Full of the commonest tokens, so that a repetition penalty touches nearly every draw."""

_TEMPERATURES = (1.5, 0.7)
"""A top-k or top-p shows at the high temperature. A penalty shows at the low one, where text repeats."""


async def neutral_settings(generate: Callable[[Json], Awaitable[str]]) -> dict[str, float]:
    """A setting is off by default if a seeded reply is the same whether it is turned off or omitted.

    Noise can only make two replies differ, so at worst a setting that is off is reported as unknown.
    """

    async def same_without(names: list[str], stated: Json, reply: str) -> bool:
        return await generate(without(stated, names)) == reply

    neutral = [name for name in NEUTRAL_SAMPLER if name != "temperature"]
    for temperature in _TEMPERATURES:
        stated = NEUTRAL_SAMPLER | {"temperature": temperature}
        reply = await generate(stated)
        if not await same_without(neutral, stated, reply):
            neutral = [name for name in neutral if await same_without([name], stated, reply)]
    if await same_without(["temperature"], NEUTRAL_SAMPLER, await generate(NEUTRAL_SAMPLER)):
        neutral.append("temperature")
    return {name: NEUTRAL_SAMPLER[name] for name in neutral}
