"""Finding out what a pair of servers can really do, before trusting an audit of them.

Most engines ignore fields that they do not know, so a status of 200 proves nothing. Each *trial* looks for
an effect, and ends in a `Result`. `check_up` runs them all. `Preflight` runs the cheap ones beside `serve`.
"""

from driftgate.audit.doctor.checkup import check_up
from driftgate.audit.doctor.preflight import Preflight

__all__ = ["Preflight", "check_up"]
