"""Fits a policy to the numerical noise of a known-good server, called the control.

`noise` gathers the measures from a run's records, `limits` fits the limits, and `text` writes the policy.
"""

from driftgate.offline.calibration.limits import MIN_REPLIES, Calibration, calibrate, measuring
from driftgate.offline.calibration.noise import Noise
from driftgate.offline.calibration.text import policy_text

__all__ = ["MIN_REPLIES", "Calibration", "Noise", "calibrate", "measuring", "policy_text"]
