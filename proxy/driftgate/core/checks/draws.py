"""What a sampler may draw at one position, as far as the reference's list of likeliest tokens tells.

The list has no tail, and engines apply top-k, top-p and min-p in different orders. So each listed token is
either certainly allowed, certainly forbidden, or left open.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftgate.core.evidence import Floats, Sampler

Mask = NDArray[np.bool_]

_LARGEST_VOCABULARY = 1 << 19


class Draws(NamedTuple):
    allowed: Mask
    open: Mask
    tail: float
    """An upper bound on the chance of drawing any unlisted token. 0 if the sampler forbids them all."""


def possible_draws(logprobs: Floats, sampler: Sampler) -> Draws:
    """`logprobs` are the reference's top list, before any temperature, with the likeliest first."""
    cutting = 1 if sampler.temperature_last else sampler.temperature
    weights, count = np.exp((logprobs - logprobs[0]) / cutting), len(logprobs)
    kept = (weights >= sampler.min_p) & (np.arange(count) < (sampler.top_k or count))
    before = np.cumsum(weights) - weights
    # Top-p is a share of a total weight. By the engine's order, that total is at least the weight of the
    # tokens that top-k and min-p keep, and at most the weight of all tokens.
    least, most = weights[kept].sum(), weights.sum() + _tail_weight(logprobs, cutting)
    allowed = kept & ((before < sampler.top_p * least) | (sampler.top_p == 1))
    possible = kept & (before < sampler.top_p * most)
    cut_off = (
        not kept[-1]
        or 0 < sampler.top_k <= count
        or (sampler.top_p < 1 and weights.sum() >= sampler.top_p * most)
    )
    if cut_off:
        return Draws(allowed, possible & ~allowed, 0)
    listed = np.exp((logprobs[allowed] - logprobs[0]) / sampler.temperature).sum()
    return Draws(
        allowed, possible & ~allowed, 1 - listed / (listed + _tail_weight(logprobs, sampler.temperature))
    )


def _tail_weight(logprobs: Floats, temperature: float) -> float:
    """An upper bound on the unlisted tokens' total weight at `temperature`, where the best token weighs 1.

    Up to a temperature of 1, they weigh most if each is as likely as the last listed token. Above 1, they
    weigh most if their mass is spread evenly over the whole vocabulary.
    """
    rest = max(0.0, 1 - float(np.exp(logprobs).sum())) + 1e-6
    best = float(logprobs[0])
    last = float(logprobs[-1]) if temperature <= 1 else math.log(rest / _LARGEST_VOCABULARY)
    return rest * math.exp(min(700, (last - best) / temperature - last))
