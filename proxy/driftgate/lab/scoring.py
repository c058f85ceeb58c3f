"""Turns logits into rows of logprobs, and scores a prompt (`prompt_logprobs`), with any scoring faults."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from driftgate.lab.numerics import Array, log_softmax
from driftgate.lab.recital import Recital

OFFSET_POSITIONS = 8
HEADERLESS_REPLY = 16
EXCLUDED = -9999.0
"""Stands for the logprob of a token that a mask rules out."""


class Row(NamedTuple):
    """One position's raw logprobs. The token at that position comes first, then the alternatives."""

    logprobs: dict[int, float]
    ranks: dict[int, int]

    @property
    def token(self) -> int:
        return next(iter(self.logprobs))


def read_row(logprobs: Array, token: int, top: int, chosen: Sequence[int] = ()) -> Row:
    """Report `token`, and either the `chosen` tokens or the `top` likeliest."""
    if math.isnan(logprobs[token]):
        tokens = [token, *(chosen or range(top))]
        return Row(dict.fromkeys(tokens, math.nan), dict.fromkeys(tokens, 0))
    ranks = {token: 0}
    if top and not chosen:
        likeliest = np.flatnonzero(logprobs >= np.partition(logprobs, -top)[-top])
        # Ties go to the lower id, as they do in greedy decoding.
        likeliest = likeliest[np.argsort(-logprobs[likeliest], kind="stable")[:top]]
        ranks.update(zip(likeliest.tolist(), range(1, top + 1), strict=True))
    for other in (token, *chosen):
        if not ranks.get(other):
            ranks[other] = int(np.count_nonzero(logprobs >= logprobs[other]))
    return Row(dict(zip(ranks, logprobs[list(ranks)].tolist(), strict=True)), ranks)


def reply_start(prompt: list[int], header: list[int]) -> int:
    """Guess where the reply starts in a scored prompt: after the last assistant header, or near the end."""
    for end in range(len(prompt), len(header) - 1, -1):
        if prompt[end - len(header) : end] == header:
            return end
    return max(1, len(prompt) - HEADERLESS_REPLY)


class PromptScorer:
    """Collects a row for every prompt token but the first, as the prefill goes by."""

    def __init__(
        self,
        prompt: Sequence[int],
        top: int,
        shifted: bool,
        offset_from: int | None,
        recital: Recital | None = None,
    ) -> None:
        self._recital = recital
        self.rows: list[Row] = []
        self._prompt = prompt
        self._top = top
        self._lead = 0 if shifted else 1
        self._offset = range(0) if offset_from is None else range(offset_from, offset_from + OFFSET_POSITIONS)
        self._seen = 0

    def feed(self, start: int, states: Array, head: Callable[[Array], Array]) -> None:
        """Score from the final states of the prompt's positions `start` onwards."""
        # Positions served from the prefix cache have no states. An engine that overlooks this reads
        # whatever its buffer holds, which here is the states of other positions.
        while self._seen < start:
            self._score(head(states[: start - self._seen]))
        self._score(head(states))

    def _score(self, logits: Array) -> None:
        for position, row in enumerate(logits, self._seen + self._lead):
            if 0 < position < len(self._prompt):
                logprobs = log_softmax(
                    self._recital.steer(row, self._prompt, position) if self._recital else row
                )
                if position in self._offset:
                    # Like a wrong softmax normaliser, this shifts the whole row and keeps its ranking.
                    logprobs -= np.random.default_rng(position).uniform(20, 30)
                self.rows.append(read_row(logprobs, self._prompt[position], self._top))
        self._seen += len(logits)
