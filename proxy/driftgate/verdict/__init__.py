"""A run's verdict, as a pure fold over its records."""

from driftgate.verdict.tally import Tally

__all__ = ["Tally"]
