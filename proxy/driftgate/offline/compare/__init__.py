"""Builds that never run together: `record` saves one's replies, and `compare` judges by what was saved."""

from driftgate.offline.compare.record import Recorded, record
from driftgate.offline.compare.run import compare

__all__ = ["Recorded", "compare", "record"]
