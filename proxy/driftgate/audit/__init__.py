"""The one auditor that live and replayed traffic both use.

A `Sample` is opened when a request is chosen, collects the reply, and ends in exactly one record. The
`Auditor` queues finished samples, has each choice judged against the reference, and gives the record to
the `Recorder`, which logs it, stores it and folds it into its run's verdict. In that order:

sample, reply_copier             editing the request, and keeping its reply
step_down                        asking for less when the edit makes the candidate fail
reading, refusal                 what the client got, and whether the reference would have refused too
examine, stages                  each choice through its prompt, model and delivery stages
judge, regenerate, retokenize    the model stage: by scoring, by regenerating, from text alone
rendering, transcribe, ending,   the other questions to the reference
length_limit, options
conclude                         the one outcome
recorder, run                    the ledger, the verdict and the log
"""

from driftgate.audit.auditor import Auditor
from driftgate.audit.sample import Sample

__all__ = ["Auditor", "Sample"]
