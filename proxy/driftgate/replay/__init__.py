"""Offline traffic: requests from logs, sent to the candidate and through the same auditor as live ones."""

from driftgate.replay.driver import Replay, ReplayProgress
from driftgate.replay.inputs import Inputs

__all__ = ["Inputs", "Replay", "ReplayProgress"]
