"""Between the relays and the auditor, which run in processes of their own so that no audit stalls a stream.

channel    messages over a socket
messages   what each side tells the other
audits       a relay's end
audit_server        the auditor's end
editor     taking the audit's fields out of a large reply, in a process that does nothing else
"""

from driftgate.link.client import AuditClient, LinkedSample
from driftgate.link.server import AuditServer

__all__ = ["AuditClient", "AuditServer", "LinkedSample"]
