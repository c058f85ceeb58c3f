"""Live traffic: everything passes through to the candidate, and a sample is audited on the way."""

from driftgate.serve.relay.app import Relay

__all__ = ["Relay"]
