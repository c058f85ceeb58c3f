"""Constrained decoding: patterns over bytes, and the token masks that make a reply match a pattern."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from driftgate.lab.checkpoint import Tokenizer

Pattern: TypeAlias = "bytes | frozenset[int] | tuple[Pattern, ...] | Either | Repeat"
"""A literal, any one byte of a set, a sequence, a choice or a repetition."""

Stack: TypeAlias = tuple[Pattern, ...]
"""What is left to match. Once expanded, it is empty or starts with a literal or a set."""

State: TypeAlias = frozenset[Stack]


@dataclass(frozen=True, eq=False)
class Either:
    options: tuple[Pattern, ...]


@dataclass(frozen=True)
class Repeat:
    item: Pattern
    least: int
    most: int


class Matcher:
    """Follows one reply through a pattern. The automaton's states are built as they are reached."""

    def __init__(self, pattern: Pattern, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._state: State = frozenset(_expand((pattern,)))
        self._moves: dict[State, dict[int, State]] = {}

    def allowed(self) -> NDArray[np.bool_]:
        """A mask by token id. The end token is allowed only after a whole match, or if no other token is."""
        tokenizer = self._tokenizer
        mask = np.array([bool(self._after(piece)) for piece in tokenizer.pieces])
        mask[list(tokenizer.specials)] = False
        mask[tokenizer.eos] = () in self._state or not mask.any()
        return mask

    def accept(self, token: int) -> None:
        self._state = self._after(self._tokenizer.pieces[token])

    def _after(self, piece: bytes) -> State:
        state = self._state
        for byte in piece:
            if state not in self._moves:
                self._moves[state] = _moves(state)
            state = self._moves[state].get(byte, frozenset())
            if not state:
                break
        return state


def _moves(state: State) -> dict[int, State]:
    moves: dict[int, State] = {}
    for stack in filter(None, state):
        head, rest = stack[0], stack[1:]
        accepted: Iterable[int]
        if isinstance(head, bytes):
            accepted, rest = head[:1], (head[1:], *rest)
        else:
            assert isinstance(head, frozenset)
            accepted = head
        following = frozenset(_expand(rest))
        for byte in accepted:
            moves[byte] = moves[byte] | following if byte in moves else following
    return moves


def _expand(stack: Stack) -> Iterator[Stack]:
    head, rest = (stack[0], stack[1:]) if stack else (None, ())
    if isinstance(head, tuple):
        yield from _expand(head + rest)
    elif isinstance(head, Either):
        for option in head.options:
            yield from _expand((option, *rest))
    elif isinstance(head, Repeat):
        if head.least <= 0:
            yield from _expand(rest)
        if head.most > 0:
            yield from _expand((head.item, Repeat(head.item, head.least - 1, head.most - 1), *rest))
    elif head == b"":
        yield from _expand(rest)
    else:
        yield stack
