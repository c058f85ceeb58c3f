"""Offline traffic: requests from logs, sent to the candidate and through the same auditor as live ones."""

from driftgate.replay.driver import Replay

__all__ = ["Replay"]
