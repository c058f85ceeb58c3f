"""One way in which a reply differs from what the model wrote."""

from dataclasses import dataclass
from typing import Literal, get_args

Unconfirmed = Literal["violation", "doubt", "unverified", "pass"]
"""What a fault can count as when the reference gives no second opinion, the gravest first."""


@dataclass(frozen=True, slots=True)
class Fault:
    check: Literal["text", "structure"]
    what: str
    """The kind of fault, as a plural. It names the finding's measure."""
    explanation: str
    """A sentence for the operator. It never holds a client's text."""
    position: int = 0
    """Where the fault is, as a character offset into the decoded tokens."""
    unconfirmed: Unconfirmed = "violation"
    """What the fault means if the reference cannot be made to write the same text."""
    can_convict: bool = True
    """False if the tokens were guessed, so that the fault may be in the guess."""
    is_setting: bool = False
    """The fault follows from a server's flags, so a reference that does the same is asked only once."""
    unreadable: bool = False
    """The markup is of no known format, so the fault is cleared only if the reference delivers the same."""

    @property
    def certain(self) -> bool:
        return self.unconfirmed == "violation"

    @property
    def worth_asking(self) -> bool:
        """Whether the reference's own delivery could change the audit's outcome."""
        return self.can_convict or self.unreadable or self.unconfirmed == "doubt"


def gravest(*faults: Fault | None) -> Fault | None:
    return min(
        filter(None, faults), key=lambda each: get_args(Unconfirmed).index(each.unconfirmed), default=None
    )


def of_calls(what: str, did: str, position: int = 0, unconfirmed: Unconfirmed = "violation") -> Fault:
    return Fault("structure", what, f"the tool-call parser {did}", position, unconfirmed)


def of_reasoning(what: str, did: str, unconfirmed: Unconfirmed = "violation") -> Fault:
    return Fault("structure", what, f"the reasoning parser {did}", 0, unconfirmed)


def renamed(number: int, position: int = 0) -> Fault:
    return of_calls("tool calls with a changed name", f"changed the name of call {number}", position)


def altered(number: int, position: int = 0) -> Fault:
    return of_calls("tool calls with changed arguments", f"changed the arguments of call {number}", position)


def broken(number: int, position: int = 0) -> Fault:
    did = f"delivered the arguments of call {number} as invalid JSON"
    return of_calls("tool calls whose arguments the parser broke", did, position)


def miscounted(wrote: int, got: int, position: int = 0) -> Fault:
    what = "replies with lost tool calls" if got < wrote else "replies with invented tool calls"
    return of_calls(what, f"delivered {got} calls where the model wrote {wrote}", position)
