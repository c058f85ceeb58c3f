"""The KV cache of one sequence, and the prefix cache through which sequences share KV blocks."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import DTypeLike

from driftgate.lab.checkpoint import Shape
from driftgate.lab.numerics import Array

BLOCK = 16
PREFIX_CACHE_BYTES = 256 << 20


class KVCache:
    """`states` is indexed by layer, key or value, head, position and channel."""

    def __init__(self, shape: Shape, dtype: DTypeLike) -> None:
        self.states: Array = np.empty((shape.layers, 2, shape.kv_heads, 0, shape.head_size), dtype)
        self.length = 0

    def reserve(self, positions: int) -> None:
        layers, pair, heads, room, channels = self.states.shape
        if positions > room:
            grown = np.empty((layers, pair, heads, positions * 5 // 4 + 64, channels), self.states.dtype)
            grown[..., : self.length, :] = self.states[..., : self.length, :]
            self.states = grown

    def append(self, block: Array) -> None:
        self.reserve(self.length + BLOCK)
        self.states[..., self.length : self.length + BLOCK, :] = block
        self.length += BLOCK

    def newest(self, count: int) -> Array:
        """A view of the last `count` positions."""
        return self.states[..., self.length - count : self.length, :]


class PrefixCache:
    """An LRU cache of full KV blocks. A block's key is a hash of the salt and every token up to its end."""

    def __init__(self, max_bytes: int = PREFIX_CACHE_BYTES) -> None:
        self._blocks: OrderedDict[bytes, Array] = OrderedDict()
        self._free = max_bytes

    def restore(self, salt: str | None, tokens: Sequence[int], into: KVCache, stale: bool = False) -> None:
        """Fill an empty cache with the longest known prefix of `tokens`."""
        hits = list(takewhile(self._blocks.__contains__, _keys(salt, tokens)))
        blocks = [self._blocks[key] for key in hits]
        if stale and blocks:
            # As if the last block had been handed to a newer prefix while its hash stayed in the table.
            strangers = (block for key, block in reversed(self._blocks.items()) if key not in hits)
            different = (block for block in strangers if not np.array_equal(block, blocks[-1]))
            blocks[-1] = next(different, blocks[0])
        for block in blocks:
            into.append(block)

    def store(self, salt: str | None, tokens: Sequence[int], cache: KVCache) -> int:
        """Keep the blocks that `cache` has computed, and return how many of their tokens were new."""
        created = 0
        # Store the last block first, so that a prefix is evicted from its end and its start stays usable.
        for index, key in reversed(list(enumerate(_keys(salt, tokens[: cache.length])))):
            if key not in self._blocks:
                self._blocks[key] = cache.states[..., index * BLOCK : (index + 1) * BLOCK, :].copy()
                self._free -= self._blocks[key].nbytes
                created += BLOCK
            self._blocks.move_to_end(key)
        while self._free < 0:
            self._free += self._blocks.popitem(last=False)[1].nbytes
        return created


def _keys(salt: str | None, tokens: Sequence[int]) -> list[bytes]:
    chain = hashlib.sha256(repr(salt).encode())
    keys = []
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        chain.update(repr(list(tokens[end - BLOCK : end])).encode())
        keys.append(chain.digest())
    return keys
