"""Sampler settings that change the logits of a known set of tokens. penalty_bounds.py says by how much.

Penalties change the tokens that came before, `logit_bias` the tokens that it names, and `min_tokens` the end
tokens. Engines differ in what they count, and may ignore a setting, so a change can be anything from zero to
its bound. Every other token keeps its logit, and the checks on which token was picked rely on that.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

_LAG_TOKENS = 8
"""An engine that decodes several tokens in a step may enforce `min_tokens` for this many tokens too long."""


@dataclass(frozen=True, slots=True)
class Penalties:
    """Each penalty is positive if it discourages repeats, and negative if it favours them."""

    presence: float = 0
    frequency: float = 0
    repetition: float = 0
    """Only its sign is used. It scales logits, which logprobs do not reveal, so its effect has no bound."""
    count_prompt: bool = False
    """Whether presence and frequency count the prompt's tokens too. Repetition is always assumed to."""
    bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: float = 0
    """How many tokens must come before an end token is allowed. Infinite if none is ever allowed."""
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
