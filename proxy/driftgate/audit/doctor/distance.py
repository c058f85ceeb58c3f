"""How far apart two sets of logprobs for one position are, in nats."""

from driftgate.audit.references.judge import TAIL
from driftgate.core.evidence import Row

_RANKS = 4


def distance(one: Row, other: Row) -> float:
    """The largest difference over each side's best few tokens. The far tail is left out, as in an audit."""
    return max(_one_way(one, other), _one_way(other, one))


def _one_way(one: Row, other: Row) -> float:
    # A token that a top list lacks is at most its second lowest entry: the lowest may be the served token.
    ceiling = sorted(other.values())[:2][-1]
    return max(
        abs(max(one[token], TAIL) - max(other.get(token, min(one[token], ceiling)), TAIL))
        for token in sorted(one, key=one.__getitem__)[-_RANKS:]
    )
