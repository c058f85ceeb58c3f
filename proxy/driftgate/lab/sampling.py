"""Logits to a token, with the transforms in vLLM's order.

Speculation is rejection sampling. A token drawn from the draft's distribution q is kept with
probability min(1, p/q), and otherwise replaced by a draw from max(0, p - q). The result follows p.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from driftgate.lab.config import Faults
from driftgate.lab.numerics import Array

BIASED_LENIENCE = 50
"""What `biased_acceptance` multiplies p/q by."""

WATERMARK_CONTEXT = 4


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
    allowed_token_ids: tuple[int, ...] = ()
    """If there are any, no other token is drawn."""
    watermark_key: int | None = None
    """Seed each draw with this key and the reply's last few tokens, unless that context is a repeat."""


class Draft(NamedTuple):
    token: int
    probabilities: Array


class Sampler:
    """Draws one sequence's tokens, from a random stream of its own."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], faults: Faults | None = None) -> None:
        faults = faults or Faults()
        self._settings = _as_applied(settings, faults)
        self._lenience = BIASED_LENIENCE if faults.biased_acceptance else 1
        self._prompt = frozenset(prompt)
        self._drawn: Counter[int] = Counter()
        self._context: tuple[int, ...] = ()
        self._contexts: set[tuple[int, ...]] = set()
        self._random = np.random.default_rng(None if settings.seed is None else settings.seed % 2**64)

    def propose(self, logits: Array, banned: Collection[int] = ()) -> Draft:
        """Draw from a draft's logits, for `draw` to verify."""
        weights = self._weights(logits, banned)
        return Draft(self._pick(weights), weights / weights.sum())

    def draw(self, logits: Array, banned: Collection[int] = (), draft: Draft | None = None) -> int:
        weights = self._weights(logits, banned)
        token = self._pick(weights) if draft is None else self._verify(weights / weights.sum(), draft)
        self._drawn[token] += 1
        self._contexts.add(self._context)
        self._context = (*self._context, token)[-WATERMARK_CONTEXT:]
        return token

    def _verify(self, target: Array, draft: Draft) -> int:
        if self._random.random() * draft.probabilities[draft.token] < self._lenience * target[draft.token]:
            return draft.token
        return self._pick(np.maximum(target - draft.probabilities, 0))

    def _pick(self, weights: Array) -> int:
        if self._settings.temperature > 0:
            # The Gumbel-max trick, with exponential noise. Unlike a search of the cumulative sum, it
            # picks the same token despite the rounding differences between one batch and another.
            weights = weights / self._source().standard_exponential(len(weights))
        return int(weights.argmax())

    def _source(self) -> np.random.Generator:
        key = self._settings.watermark_key
        if key is None or self._context in self._contexts:
            return self._random
        return np.random.default_rng([key, len(self._context), *self._context])

    def _weights(self, logits: Array, banned: Collection[int]) -> Array:
        """Each token's odds of being drawn."""
        scores = self._adjust(logits.astype(np.float64))
        if banned:
            allowed = scores.copy()
            allowed[list(banned)] = -np.inf
            # A finished grammar leaves only the end token, which then outranks `min_tokens`.
            scores = scores if allowed.max() == -np.inf else allowed
        best = scores.argmax()
        if self._settings.temperature > 0 and not math.isnan(scores[best]):
            return self._truncate(np.exp((scores - scores[best]) / self._settings.temperature))
        weights = np.zeros(len(scores))
        weights[best] = 1
        return weights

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
        if settings.allowed_token_ids:
            scores[~np.isin(np.arange(len(scores)), settings.allowed_token_ids)] = -np.inf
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


def _as_applied(settings: Sampling, faults: Faults) -> Sampling:
    if faults.force_greedy:
        settings = replace(settings, temperature=0.0)
    if faults.ignore_temperature and settings.temperature > 0:
        settings = replace(settings, temperature=1.0)
    if faults.ignore_top_k:
        settings = replace(settings, top_k=0)
    if faults.ignore_top_p:
        settings = replace(settings, top_p=1.0)
    return settings
