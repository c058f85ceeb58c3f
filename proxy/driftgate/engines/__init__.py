"""Talking to inference servers: one module per dialect, and `Server`, which finds the right one."""

from driftgate.engines.base import Engine, Identity, Observation, Prober, Scoring
from driftgate.engines.server import Server

__all__ = ["Engine", "Identity", "Observation", "Prober", "Scoring", "Server"]
