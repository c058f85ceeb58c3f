"""`serve`, put together: its two halves, and the processes that run them."""

from driftgate.service.startup import Service, serving

__all__ = ["Service", "serving"]
