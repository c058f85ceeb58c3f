"""Judging a reply against the reference. Live, replayed and recorded replies all come here.

A reply goes through these modules in order:

collecting/            edits the request and collects the reply
auditor, pipeline      queue it as a `Sample`
reading, refusal       work out what the client got, or whether the reference would have refused too
stages/                takes each choice through its prompt, model and delivery stages
conclude, outcome      give the record its one outcome

The stages use these:

references/            screens the reference's logprobs, then confirms what looks wrong
from_text/             finds the tokens of a reply that came as text alone
questions/             asks the reference for anything else that a check needs
calls/                 makes, counts and throttles the calls to the reference

`windows` judges a stream before it has ended. `baseline/` and `doctor/` send requests of their own.
"""

from driftgate.audit.auditor import Auditor
from driftgate.audit.sample import Sample

__all__ = ["Auditor", "Sample"]
