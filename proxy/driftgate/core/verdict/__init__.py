"""Turns a run's audit records into its verdict. It does no I/O, and constant work for each record.

Start with `tally.py`, which counts each record, and then `statement.py`, which states the verdict.

The guarantee. However often the verdict is read, and for however long:

- If a candidate's violation rate is within the budget, overall and in every slice, its rate of gross
  violations is within the gross budget, its sampler is right, and its excess surprise is within the policy's
  tolerance, the chance that it ever fails is at most `alpha`.
- If a candidate's overall rate is at or over the budget, the chance that it ever passes is at most `alpha`.
  That goes for the rate among distinct replies, and for the rate among requests, which counts every repeat
  and the candidate's own failures. It holds however late, and in whatever order, the audits end.

Why it holds. Each test is a bet against the claim that it would refute, at odds that are fair or worse if
that claim is true. The bet's wealth (a likelihood ratio) is then a non-negative supermartingale that starts
at 1, and by Ville's inequality the chance that it ever reaches 1/a is at most a. The tests that can fail a
run share `alpha`. They count whole requests, since the tokens and choices of one are dependent.

bets          the statistical tests
fail_tests    the rate tests that can fail a run; `culprits` traces a failure to replicas or models
surprise      the test on sampled replies that come without logprobs
slices        parts of the traffic that can fail a run on their own
kinds         parts of the traffic that block a pass if they go unjudged; `coverage` applies that rule
passing       the evidence for a pass, and how a pass lapses
overview      the numbers that a report shows beside the verdict
fold          a tally and an overview together, and their checkpoint; `upgrade` reads older checkpoints
situation     what the verdict needs to know besides the records, such as the time
obstacles     the reasons why a run has not passed
baseline      what a baseline, or a candidate that is its own reference, means for the verdict
forecast      how long an undecided run will take to reach a verdict
blind_spots   what the audits could not see
diagnosis     the kind of fault that a failure suggests
fixed         the simpler verdict of `compare`, on a fixed set of recorded requests
"""

from driftgate.core.verdict.fixed import FixedSet
from driftgate.core.verdict.fold import Fold
from driftgate.core.verdict.situation import Situation
from driftgate.core.verdict.statement import statement
from driftgate.core.verdict.tally import Tally

__all__ = ["FixedSet", "Fold", "Situation", "Tally", "statement"]
