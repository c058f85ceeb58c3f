"""A drill: driftgate writes the requests itself, for an operator who has neither traffic nor a log.

words     the prose, code and scripts that requests are made of
kinds     each kind of request, the likeliest to show a fault first
target    what the candidate can be asked: its context, models, APIs and markup
plan      which kinds to send next, given what has been found
driver    sends them, and stops once the verdict is decided
inputs    the same requests as a log, for `record` and `calibrate`
"""

from driftgate.offline.drill.driver import Drill
from driftgate.offline.drill.inputs import drill_inputs

__all__ = ["Drill", "drill_inputs"]
