"""A model that costs nothing to run: each token is a word, and depends only on the token before it."""

import itertools
import math
import random
import zlib
from collections.abc import Iterator

NAME = "mock"
FIRST_ID = 20_000
"""Ids have five digits, as most of a real vocabulary's do."""
SIZE = 256
RANKS = 20

WORDS = {
    FIRST_ID + at: " " + "".join(letters)
    for at, letters in enumerate(itertools.product("bdkm", "aeio", "lnrs", "aeou"))
}
_IDS = {word.strip(): token for token, word in WORDS.items()}

_WEIGHTS = [0.45**rank for rank in range(RANKS)]
LOGPROBS = [math.log(weight / sum(_WEIGHTS)) for weight in _WEIGHTS]

Step = tuple[int, int]
"""A token, and the rank of the one that follows it."""


def successor(token: int, rank: int) -> int:
    """The best successors visit every word in turn, so a greedy reply is never a short loop."""
    return FIRST_ID + (5 * token + 1 + 37 * rank) % SIZE


def rank_of(token: int, following: int) -> int:
    """`RANKS` or more if it is not among the listed successors."""
    return (following - successor(token, 0)) * pow(37, -1, SIZE) % SIZE


def tokenize(text: str) -> list[int]:
    return [_IDS.get(word) or FIRST_ID + zlib.crc32(word.encode()) % SIZE for word in text.split()]


def detokenize(tokens: list[int]) -> str:
    return "".join(map(WORDS.__getitem__, tokens))


def walk(token: int, greedy: bool, rng: random.Random) -> Iterator[Step]:
    """An endless reply. Unless it is greedy, it is drawn honestly at temperature 1."""
    bounds = list(itertools.accumulate(_WEIGHTS))
    while True:
        for rank in [0] * 16 if greedy else rng.choices(range(RANKS), cum_weights=bounds, k=16):
            yield token, rank
            token = successor(token, rank)
