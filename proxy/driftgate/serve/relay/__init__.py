"""Live traffic: everything passes through to the candidate, and a sample is audited on the way.

`app` routes each request, `sampler` chooses those to audit, and `sampled` relays them. In block mode, `hold`
keeps a reply back for its audit, and `breaker` takes over once the run has failed.
"""

from driftgate.serve.relay.app import Relay

__all__ = ["Relay"]
