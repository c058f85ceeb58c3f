"""Messages between each relay and the auditor. They are separate processes, so no audit stalls a stream.

The messages of one audit, in order:

    relay                         auditor
      | --- Opened -------------->  |   a request was sampled
      | --- Collected ----------->  |   (any number) the next events of a long reply
      | --- JudgeWindow --------->  |   (--hold window only, any number) judge what has come so far
      | <-- WindowJudged ---------  |   release it, go on holding it, or end the stream
      | --- Submitted ----------->  |   the reply is complete, and is queued
      | --- Overdue ------------->  |   (block mode only) the relay stopped waiting
      | <-- Judged ---------------  |   the record has its outcome
      | <-- Counted --------------  |   the verdict includes it, so the relay can forget it

An audit that ends in the relay sends `Ended` in place of `Submitted`, and gets only `Counted`. If the
auditor dies, the relay sends its uncounted audits to the next auditor as `Lost`.

Apart from audits, the auditor sends `Sync` four times a second, and the relay answers with a `Report`.

`client` is the relay's end, `server` is the auditor's, and `channel` is the socket between them.
"""

from driftgate.serve.ipc.client import AuditClient
from driftgate.serve.ipc.server import AuditServer

__all__ = ["AuditClient", "AuditServer"]
