"""Logits to a token, with the transforms in vLLM's order."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from driftgate.lab.numerics import Array


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0


class Sampler:
    """Draws one sequence's tokens, from a random stream of its own."""

    def __init__(self, settings: Sampling, prompt: Sequence[int]) -> None:
        self._settings = settings
        self._prompt = frozenset(prompt)
        self._drawn: Counter[int] = Counter()
        self._random = np.random.default_rng(None if settings.seed is None else settings.seed % 2**64)

    def draw(self, logits: Array, banned: Collection[int] = ()) -> int:
        scores = self._adjust(logits.astype(np.float64))
        if banned:
            scores[list(banned)] = -np.inf
        if self._settings.temperature > 0:
            weights = self._truncate(np.exp((scores - scores.max()) / self._settings.temperature))
            # A race of exponential clocks. Unlike a walk along the cumulative sum, its winner
            # survives the rounding differences between one batch and another.
            scores = weights / self._random.standard_exponential(len(weights))
        token = int(scores.argmax())
        self._drawn[token] += 1
        return token

    def _adjust(self, scores: Array) -> Array:
        settings = self._settings
        for token, bias in settings.logit_bias.items():
            scores[token] += bias
        if (penalty := settings.repetition_penalty) != 1:
            seen = list(self._prompt.union(self._drawn))
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in self._drawn.items():
                scores[token] -= settings.presence_penalty + settings.frequency_penalty * count
        return scores

    def _truncate(self, weights: Array) -> Array:
        """Zero the tail of `weights`, whose largest is 1."""
        settings = self._settings
        weights[weights < settings.min_p] = 0
        if 0 < settings.top_k < len(weights):
            weights[weights < np.partition(weights, -settings.top_k)[-settings.top_k]] = 0
        if settings.top_p < 1:
            descending = np.sort(weights)[::-1]
            mass = descending.cumsum()
            weights[weights < descending[np.searchsorted(mass, settings.top_p * mass[-1])]] = 0
        return weights
