"""Settings that move the logits of known tokens only, and how far they can move them.

Penalties move the tokens that came before, a bias those that it names, and `min_tokens` those that end a
reply. Engines differ in what they count, and may ignore a setting, so a move can be anything from none to its
bound. Every other token keeps its logit, which is what the checks on the pick go by.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

_LAG_TOKENS = 8
"""An engine that decodes several tokens in a step may notice this late that `min_tokens` was reached."""


@dataclass(frozen=True, slots=True)
class Penalties:
    """Each penalty is positive if it discourages repeats, and negative if it favours them."""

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
        """Whether the end tokens may be forbidden at this position."""
        return self.min_tokens > 0 and position < self.min_tokens + _LAG_TOKENS
