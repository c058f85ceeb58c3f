"""A run's verdict: a pure fold over its records, with constant work for each.

The guarantee. However often the verdict is read, and for however long:

- A candidate whose violation rate is within the budget, overall and in every slice, and whose gross rate
  is within the gross budget, and whose sampler is right, ever fails with a chance of at most `alpha`.
- A candidate whose overall rate is at or over the budget ever passes with a chance of at most `alpha`. That
  goes for the rate among distinct replies, and for the rate among requests, which counts every repeat and
  the candidate's own failures. It holds however late, and in whatever order, the audits end.

Why it holds. Each test is a bet against the claim that it would refute, at odds that are fair or worse if
that claim is true. Its wealth is then a non-negative supermartingale that starts at 1, and by Ville's
inequality the chance that it ever reaches 1/a is at most a. The failing tests share `alpha` equally.

The unit is the request, since the tokens and choices of one are dependent.

bets          the bets
slices        which failing tests a record goes to
kinds         which kinds of traffic a record belongs to, and their counts
passing       the evidence for a pass, and how a pass lapses
arrival       audits put back in the order in which their requests arrived
tally         what the verdict rests on
overview      what a report shows beside the verdict
fold          both together, and their checkpoint; `upgrade` reads older checkpoints
statement     the verdict object, from a tally and the `situation`
obstacles     what holds a pass back; `coverage` says which traffic does
blind_spots   what a pass did not see
diagnosis     the kind of fault that a failure suggests
fixed         the simpler verdict on a fixed set of items
"""

from driftgate.verdict.fixed import FixedSet
from driftgate.verdict.fold import Fold
from driftgate.verdict.situation import Situation
from driftgate.verdict.statement import statement
from driftgate.verdict.tally import Tally

__all__ = ["FixedSet", "Fold", "Situation", "Tally", "statement"]
