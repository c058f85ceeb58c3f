"""Detects a server that watermarks its text, and finds which of its draws can still test its sampler.

vLLM's watermark takes a draw's random numbers from a secret key and the last few tokens of the reply,
whatever the prompt and the seed. Each draw is fair, but two draws after the same tokens use the same numbers,
and so are not independent. The server does not say how many tokens it uses, so a draw is known to be new only
if no earlier draw came right after the same token.
"""

from collections.abc import Awaitable, Callable

from driftgate.core.apis.asked import NEUTRAL_SAMPLER
from driftgate.core.wire.jsontext import Json

_SEEDS = (1, 2, 3)
"""Three seeds are tried, since noise can make one pair of replies differ, but seldom all three."""


async def watermarks(generate: Callable[[Json], Awaitable[str]]) -> bool:
    """Whether opting out of the watermark changes seeded replies."""
    for seed in _SEEDS:
        settings = NEUTRAL_SAMPLER | {"temperature": 1.5, "seed": seed, "max_tokens": 16}
        if await generate(settings) == await generate(settings | {"watermarking": False}):
            return False
    return True


class PastDraws:
    """Remembers each token after which a draw was made. The vocabulary bounds its size."""

    def __init__(self) -> None:
        self._followed: set[int] = set()

    def repeated(self, token_ids: list[int]) -> frozenset[int]:
        """Note a reply's draws, and give the positions of those that may repeat an earlier one."""
        positions = {0}  # every reply starts from the same numbers, on every server of a fleet
        for at, before in enumerate(token_ids[:-1], 1):
            if before in self._followed:
                positions.add(at)
            self._followed.add(before)
        return frozenset(positions)
