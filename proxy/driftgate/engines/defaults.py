"""Finding out which sampler settings a server leaves neutral, where no route tells."""

from collections.abc import Awaitable, Callable

from driftgate.wire.asked import NEUTRAL_SAMPLER
from driftgate.wire.jsontext import Json

PROMPT = "The cat and the dog, a bird in a tree. It is of the sea, and to the sky it was a"
"""Full of the commonest tokens, so that a repetition penalty touches nearly every draw."""

_TEMPERATURES = (1.5, 0.7)
"""Hot draws reach the tail, where a top-k or top-p shows.

Cool ones repeat themselves, where a penalty does.
"""


async def neutral_settings(generate: Callable[[Json], Awaitable[str]]) -> dict[str, float]:
    """A setting is neutral if seeded replies are the same with it stated so as with it left out.

    Noise can only make two replies differ, and so only make a neutral setting look unknown.
    """

    async def same_without(names: list[str], stated: Json, reply: str) -> bool:
        return await generate({name: value for name, value in stated.items() if name not in names}) == reply

    neutral = [name for name in NEUTRAL_SAMPLER if name != "temperature"]
    for temperature in _TEMPERATURES:
        stated = NEUTRAL_SAMPLER | {"temperature": temperature}
        reply = await generate(stated)
        if not await same_without(neutral, stated, reply):
            neutral = [name for name in neutral if await same_without([name], stated, reply)]
    if await same_without(["temperature"], NEUTRAL_SAMPLER, await generate(NEUTRAL_SAMPLER)):
        neutral.append("temperature")
    return {name: NEUTRAL_SAMPLER[name] for name in neutral}
