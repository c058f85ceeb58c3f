"""Fitting a policy to the noise of a known-good server: measure it (`noise`), fit (`limits`), write
(`text`)."""

from driftgate.calibration.limits import MIN_REPLIES, Calibration, calibrate, measuring
from driftgate.calibration.noise import Noise
from driftgate.calibration.text import policy_text

__all__ = ["MIN_REPLIES", "Calibration", "Noise", "calibrate", "measuring", "policy_text"]
