"""Judging a reply against the reference. Live, replayed and recorded replies all come here.

A reply goes through these modules in order:

collector              edits the request and collects the reply (`step_down` says how much to ask for)
auditor, pipeline      queue it as a `Sample`
reading, refusal       work out what the client got, or whether the reference would have refused too
examine, stages        take each choice through its prompt, model and delivery stages
judge, references/     the model stage: screen the reference's logprobs, then confirm what looks wrong
conclude, outcome      give the record its one outcome

The other modules each put one question to the reference, through a `Session`.
"""

from driftgate.audit.auditor import Auditor
from driftgate.audit.sample import Sample

__all__ = ["Auditor", "Sample"]
