"""The counters behind the metrics: a plain dict, cheap to update and easy to sum across processes."""

from bisect import bisect_left
from collections import defaultdict
from functools import cache

# The upper edges of histogram buckets.
SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
NATS = (1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3)

Key = tuple[str, ...]
"""A metric's name, then its label values. Text from a client or a server is never used as a label."""


class Meter(defaultdict[Key, float]):
    def __init__(self) -> None:
        super().__init__(float)

    def observe(self, key: Key, value: float, edges: tuple[float, ...]) -> None:
        """Add a value to a histogram, which is stored under `(*key, bucket_number)` and `(*key, "sum")`."""
        bucket, total = _histogram_keys(key, bisect_left(edges, value))
        self[bucket] += 1
        self[total] += value


@cache
def _histogram_keys(key: Key, bucket: int) -> tuple[Key, Key]:
    return (*key, str(bucket)), (*key, "sum")
