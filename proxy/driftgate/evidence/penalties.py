"""Settings that move the logits of known tokens only, and how far they can move them.

Penalties move the tokens that came before, a bias those that it names, and `min_tokens` those that end a
reply. Engines differ in what they count, and may ignore a setting, so a move can be anything from none to its
bound. Every other token keeps its logit, which is what the checks on the pick go by.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from driftgate.evidence.stand_ins import STAND_IN

if TYPE_CHECKING:
    from driftgate.evidence.tokens import Row, Served

Reach = Callable[[int, int], float]
"""The most, in nats, that a token can have been lowered (given the sign 1) or raised (given -1)."""

_LAG_TOKENS = 8
"""An engine that decodes several tokens in a step may notice this late that `min_tokens` was reached."""


@dataclass(frozen=True, slots=True)
class Penalties:
    """The first three are positive if they hold repeats back, and negative if they favour them."""

    presence: float = 0
    frequency: float = 0
    repetition: float = 0
    """Only its sign is used. It scales logits, whose size logprobs do not tell, so it has no bound."""
    count_prompt: bool = False
    """Whether presence and frequency count the prompt's tokens too. Repetition is always taken to."""
    bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: float = 0
    """How many tokens come before an end token may. Infinite if one never may."""
    ends: frozenset[int] | None = frozenset()
    """The end tokens that are known so far. None if any token could be one."""

    @classmethod
    def of(cls, settings: Mapping[str, float]) -> "Penalties":
        return cls(
            settings["presence_penalty"], settings["frequency_penalty"], settings["repetition_penalty"] - 1
        )

    def __bool__(self) -> bool:
        return bool(self.presence or self.frequency or self.repetition or self.bias or self.min_tokens)

    @property
    def raises(self) -> bool:
        """Whether any token can become more likely than it was."""
        return min(self.presence, self.frequency, self.repetition, -max(self.bias.values(), default=0)) < 0

    def bans_ends(self, position: int) -> bool:
        """Whether the end tokens may be ruled out there."""
        return self.min_tokens > 0 and position < self.min_tokens + _LAG_TOKENS

    def reaches(self, served: "Served") -> Iterator[Reach]:
        """For each position in turn, how far the penalties and the bias reach. Use each before the next."""
        prompt = set(served.prompt_ids)
        counts = Counter(served.prompt_ids if self.count_prompt else ())
        generated = served.true_ids or served.token_ids
        known_past = bool(prompt) and generated[: len(served.token_ids)] == served.token_ids
        longest_past = (served.prompt_tokens or math.inf) + len(generated)
        any_bias = {sign: max((-sign * each for each in self.bias.values()), default=0) for sign in (1, -1)}

        def most(token: int, sign: int) -> float:
            has_id = token < STAND_IN  # one that has none could be any token
            count = counts[token] if has_id and known_past else longest_past
            if sign * self.repetition > 0 and (count or token in prompt):
                return math.inf
            bias = -sign * self.bias.get(token, 0) if has_id else any_bias[sign]
            moves = (bias, sign * self.presence, sign * self.frequency and sign * self.frequency * count)
            return sum(move for move in moves[: 3 if count else 1] if move > 0)

        for token in served.token_ids:
            yield most
            counts[token] += 1

    def allowed_for(self, served: "Served", rows: Mapping[int, "Row"]) -> dict[int, "Row"]:
        """`rows`, with each token's lead over the served one cut by as much as these settings could cut it.

        The best token is never made to look wrong. A row is emptied where any pick would be explained.
        """
        allowed = dict(rows)
        if not self:
            return allowed
        for at, (token, most) in enumerate(zip(served.token_ids, self.reaches(served), strict=True)):
            if (own := rows.get(at, {}).get(token)) is None:
                continue
            favoured, banned = most(token, -1), self.ends if self.bans_ends(at) else ()
            if banned is None or favoured == math.inf:
                allowed[at] = {}
                continue
            allowed[at] = {
                other: max(
                    min(own, value), -math.inf if other in banned else value - most(other, 1) - favoured
                )
                for other, value in rows[at].items()
            }
        return allowed
