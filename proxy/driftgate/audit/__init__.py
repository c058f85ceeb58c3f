"""The one auditor that live and replayed traffic both use.

A `Sample` is opened when a request is chosen, collects the reply, and ends in exactly one record. The
`Auditor` queues finished samples, has each choice judged against the reference, and gives the record to
the `Recorder`, which logs it, stores it and folds it into its run's verdict.
"""

from driftgate.audit.auditor import Auditor
from driftgate.audit.sample import Sample

__all__ = ["Auditor", "Sample"]
