"""What all the choices of one reply share, while they are judged."""

import random
from dataclasses import dataclass

from driftgate.audit.windows import WindowChecks
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.policy import Policy
from driftgate.engines import Engine


@dataclass(frozen=True, slots=True)
class Subject:
    request: GenerationRequest
    candidate: Engine
    model: str | None
    policy: Policy
    from_text: bool
    generated: int | None
    """How many tokens the candidate says that it generated, if the reply has one choice."""
    rng: random.Random
    near_surprise_fail: bool = False
    """See `Judge.near_surprise_fail`."""
    continued: bool = False
    """See `ReadReply.continued`."""
    window_checks: WindowChecks | None = None
    is_window: bool = False
    """For these two, see the fields of the same names in `Sample`."""

    @property
    def knows_penalties(self) -> bool:
        """Whether it is certain that the candidate applies no penalty besides the request's."""
        return self.request.states_penalties and self.candidate.dialect.quirks.samples_as_asked
