"""The long prompts that the reference has lately read, and so has probably cached."""

import asyncio
from collections import OrderedDict
from itertools import takewhile
from weakref import WeakValueDictionary

_BLOCK_TOKENS = 128
_MAX_BLOCKS = 100_000


def blocks_of(salt: str, prompt: list[int]) -> list[int]:
    """For each whole block, a hash of the salt and of all the tokens up to its end."""
    chain = hash(salt)
    ends = range(_BLOCK_TOKENS, len(prompt), _BLOCK_TOKENS)
    return [chain := hash((chain, *prompt[end - _BLOCK_TOKENS : end])) for end in ends]


class SentPrefixes:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._prefills: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    def known(self, blocks: list[int]) -> int:
        """How many leading tokens of a prompt were sent to the reference before, and so may be cached."""
        return _BLOCK_TOKENS * len(list(takewhile(self._blocks.__contains__, blocks)))

    def note(self, blocks: list[int]) -> None:
        for block in blocks:
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > _MAX_BLOCKS:
            self._blocks.popitem(last=False)

    def prefilling(self, salt: str, prompt: list[int]) -> asyncio.Lock:
        """A lock shared by prompts with the same first uncached block, so that it is computed only once."""
        unread = next((each for each in blocks_of(salt, prompt) if each not in self._blocks), None)
        return asyncio.Lock() if unread is None else self._prefills.setdefault(unread, asyncio.Lock())
