"""Between the relays and the auditor, which run in processes of their own so that no audit stalls a stream.

channel    messages over a socket
messages   what each side tells the other
desk       a relay's end
hub        the auditor's end
editor     taking the audit's fields out of a large reply, in a process that does nothing else
"""

from driftgate.link.desk import Desk, LinkedSample
from driftgate.link.hub import Hub

__all__ = ["Desk", "Hub", "LinkedSample"]
