"""The `serve` command's processes: a supervisor, the relays and the auditor."""

from driftgate.serve.processes.startup import Service, serving

__all__ = ["Service", "serving"]
