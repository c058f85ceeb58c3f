"""A LoRA adapter, seeded by its name and merged into the weights."""

import zlib
from dataclasses import replace

import numpy as np

from driftgate.lab.checkpoint import Checkpoint
from driftgate.lab.numerics import Array

RANK = 4
STRENGTH = 0.4
"""The standard deviation of the LoRA delta, as a share of the median magnitude of the weight it changes."""
TARGETS = ("q_proj.weight", "v_proj.weight")


def with_adapter(base: Checkpoint, adapter: str) -> Checkpoint:
    def tensor(name: str) -> Array:
        weight = base.tensor(name)
        if not name.endswith(TARGETS):
            return weight
        random = np.random.RandomState(zlib.crc32(f"{adapter} {name}".encode()))
        outputs, inputs = weight.shape
        delta = random.standard_normal((outputs, RANK)) @ random.standard_normal((RANK, inputs))
        scale = STRENGTH * np.median(np.abs(weight)) / RANK**0.5
        return np.asarray(weight + scale * delta, weight.dtype)

    return replace(base, tensor=tensor)
