"""Bounds on how far `Penalties` can have moved each token's logit, at each position of a reply."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from driftgate.core.evidence.penalties import Penalties
from driftgate.core.evidence.stand_ins import STAND_IN
from driftgate.core.evidence.tokens import Row, Served

MoveBound = Callable[[int, int], float]
"""Given a token and a sign: the most, in nats, that its logit can have been lowered (1) or raised (-1)."""


def move_bounds(penalties: Penalties, served: Served) -> Iterator[MoveBound]:
    """Yield a `MoveBound` for each position. They share state, so use each one before taking the next."""
    prompt = set(served.prompt_ids)
    counts = Counter(served.prompt_ids if penalties.count_prompt else ())
    generated = served.true_ids or served.token_ids
    known_past = bool(prompt) and generated[: len(served.token_ids)] == served.token_ids
    longest_past = (served.prompt_tokens or math.inf) + len(generated)
    any_bias = {sign: max((-sign * each for each in penalties.bias.values()), default=0) for sign in (1, -1)}

    def most(token: int, sign: int) -> float:
        has_id = token < STAND_IN  # a token without a real id could be any token
        count = counts[token] if has_id and known_past else longest_past
        if sign * penalties.repetition > 0 and (count or token in prompt):
            return math.inf
        bias = -sign * penalties.bias.get(token, 0) if has_id else any_bias[sign]
        moves = (
            bias,
            sign * penalties.presence,
            sign * penalties.frequency and sign * penalties.frequency * count,
        )
        return sum(move for move in moves[: 3 if count else 1] if move > 0)

    for token in served.token_ids:
        yield most
        counts[token] += 1


def allowed_for(penalties: Penalties, served: Served, rows: Mapping[int, Row]) -> dict[int, Row]:
    """`rows`, with each token's lead over the served token cut by as much as the penalties could cut it.

    A lead is never cut below zero or enlarged, so serving the best token never looks wrong. A row is emptied
    where the penalties could explain any pick.
    """
    allowed = dict(rows)
    if not penalties:
        return allowed
    for at, (token, most) in enumerate(zip(served.token_ids, move_bounds(penalties, served), strict=True)):
        if (own := rows.get(at, {}).get(token)) is None:
            continue
        favoured, banned = most(token, -1), penalties.ends if penalties.bans_ends(at) else ()
        if banned is None or favoured == math.inf:
            allowed[at] = {}
            continue
        allowed[at] = {
            other: max(min(own, value), -math.inf if other in banned else value - most(other, 1) - favoured)
            for other, value in rows[at].items()
        }
    return allowed
