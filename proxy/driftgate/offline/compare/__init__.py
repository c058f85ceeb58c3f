"""Compares builds that never run together. `record` saves a build's replies, and `compare` judges them."""

from driftgate.offline.compare.record import Recorded, record
from driftgate.offline.compare.run import compare

__all__ = ["Recorded", "compare", "record"]
