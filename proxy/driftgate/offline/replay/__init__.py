"""Replays logged requests: each is sent to the candidate, and audited exactly as a live one is."""

from driftgate.offline.replay.driver import Replay

__all__ = ["Replay"]
