"""Rounding, and the few kernels that the rest is built from."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.floating[Any]]

GROUP = 32
TILE = 64


def to_float32(values: Array) -> Array:
    return values.astype(np.float32, copy=False)


def to_bfloat16(values: Array) -> Array:
    """Round to the nearest bfloat16, ties to even. The result is held in float32."""
    bits = to_float32(values).view(np.uint32)
    rounded = bits >> np.uint32(16)
    rounded &= np.uint32(1)
    rounded += np.uint32(0x7FFF)
    rounded += bits
    rounded &= np.uint32(0xFFFF0000)
    return rounded.view(np.float32)


def quantise(values: Array, bits: int) -> Array:
    """Round each group of 32 along the last axis to 2**bits even levels between its extremes."""
    groups = values.reshape(-1, min(GROUP, values.shape[-1]))
    low = groups.min(axis=1, keepdims=True)
    step = (groups.max(axis=1, keepdims=True) - low) / (2**bits - 1)
    step[step == 0] = 1
    levels: Array = np.rint((groups - low) / step) * step + low
    return levels.reshape(values.shape)


def project(rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`.

    OpenBLAS repacks a large matrix on every call, which costs more than multiplying it by the few
    rows of a decode step. Cutting `weight` into tiles makes OpenBLAS take its small-matrix path instead.
    """
    outputs, inputs = weight.shape
    if 1 < len(rows) <= 24 and inputs > TILE and outputs % TILE == 0:
        tiles: Array = weight.reshape(-1, TILE, inputs) @ rows.T
        return np.ascontiguousarray(tiles.reshape(outputs, -1).T)
    return rows @ weight.T


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
