"""Finding out which sampler settings a server leaves neutral, where no route tells."""

from collections.abc import Awaitable, Callable

from driftgate.wire.asked import NEUTRAL_SAMPLER
from driftgate.wire.jsontext import Json

_HOT = 1.5
"""Hot enough that draws reach the tail, where a top-k or top-p would show."""


async def neutral_settings(generate: Callable[[Json], Awaitable[str]]) -> dict[str, float]:
    """A setting is neutral if a seeded reply is the same with it stated so as with it left out.

    Noise can only make two replies differ, and so only make a neutral setting look unknown.
    """
    hot = NEUTRAL_SAMPLER | {"temperature": _HOT}
    stated = await generate(hot)
    others = [name for name in NEUTRAL_SAMPLER if name != "temperature"]
    if await generate({"temperature": _HOT}) != stated:
        others = [
            name for name in others if await generate({k: v for k, v in hot.items() if k != name}) == stated
        ]
    unheated = {name: value for name, value in NEUTRAL_SAMPLER.items() if name != "temperature"}
    if await generate(unheated) == await generate(NEUTRAL_SAMPLER):
        others.append("temperature")
    return {name: NEUTRAL_SAMPLER[name] for name in others}
