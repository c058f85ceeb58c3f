"""What a server says about itself: its engine, its build, its models and its default settings."""

from dataclasses import dataclass, field

from driftgate.core.evidence.binding import BEFORE_DETAIL
from driftgate.core.evidence.penalties import Penalties

UNKNOWN = "unknown"
"""The version of a server that does not report one."""


@dataclass(frozen=True, slots=True)
class Identity:
    engine: str
    build: str
    """The version and the weights, as far as the server reports them. A change starts a new run."""
    models: tuple[str, ...]
    context: int | None = None
    """The context length, in tokens."""
    slots: int | None = None
    """How many requests llama.cpp serves at once."""
    steers: bool = False
    """The server's default settings include a penalty, so a greedy pick need not be the likeliest token."""
    sampler: tuple[tuple[str, float], ...] = ()
    """The default sampler settings, if the server reports them."""
    fixed_seed: bool = False
    """Requests without a seed all get the same one, so their random draws are not independent."""
    penalties: Penalties = field(default_factory=Penalties)
    """The default penalties, if the server reports them and no other default changes greedy picks."""
    takes_adapters: bool = False
    """The server says that it can load LoRA adapters."""
    detail: str = field(default="", compare=False)
    """A fingerprint or a weight version that tells apart two builds of the same name, once it is known.

    A change starts a new run. It does not affect how requests are edited, nor waivers and recordings.
    """

    def __str__(self) -> str:
        return f"{self.engine} {self.build}"

    @property
    def in_full(self) -> str:
        """The name with the detail. This is what a run is bound to."""
        return f"{self}{BEFORE_DETAIL}{self.detail}" if self.detail else str(self)

    @property
    def version(self) -> str:
        return self.build.partition(" ")[0]

    @property
    def maker(self) -> str:
        """For a plain OpenAI-compatible server, the program that it turned out to be, such as `ollama`."""
        return self.build.partition(" ")[2]
