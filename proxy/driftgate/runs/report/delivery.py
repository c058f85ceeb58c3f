"""What the model wrote, what the client should have got, and what it got, with the difference marked."""

import json
from typing import Any, NamedTuple

from driftgate.core.checks.delivery.literals import BROKEN, parse_json, same_value
from driftgate.core.checks.result import first_difference

DELIVERY_CHECKS = ("text", "structure")

CONTEXT_CHARACTERS = 400
"""How much text is shown on each side of a difference, and at each end of a text that is shortened."""
_MAX_CALLS = 32


class Marked(NamedTuple):
    before: str
    differing: str = ""
    after: str = ""


class Part(NamedTuple):
    """The reasoning, the content, one call, or the finish reason."""

    label: str
    expected: Marked
    delivered: Marked

    @property
    def differs(self) -> bool:
        return bool(self.expected.differing or self.delivered.differing)


class Delivery(NamedTuple):
    written: str
    parts: list[Part]


def delivery_of(kept: dict[str, Any]) -> Delivery | None:
    """`kept` is one choice of a record's content. Older records have no delivery."""
    if not (kept.get("expected") and kept.get("delivered")):
        return None
    expected, got = kept["expected"], kept["delivered"]
    pairs = [
        (name.capitalize(), expected[name].strip(), got[name].strip()) for name in ("reasoning", "content")
    ]
    for at in range(min(max(len(expected["calls"]), len(got["calls"])), _MAX_CALLS)):
        wanted, call = (next(iter(each["calls"][at:]), ("", "")) for each in (expected, got))
        if same_value(parse_json(wanted[1]), parse_json(call[1])) and wanted[0] and call[0]:
            wanted = wanted[0], call[1]  # spacing and the order of keys are no difference
        elif parse_json(call[1]) is not BROKEN:
            wanted, call = _respaced(wanted), _respaced(call)
        pairs.append((f"Call {at + 1}", " ".join(wanted).strip(), " ".join(call).strip()))
    pairs.append(("Finish reason", expected["finish_reason"] or "", got["finish_reason"] or ""))
    parts = [Part(label, *_marked(one, other)) for label, one, other in pairs if one or other]
    return Delivery(_ends_of(kept["written"]), parts)


def _respaced(call: tuple[str, str]) -> tuple[str, str]:
    value = parse_json(call[1])
    return call if value is BROKEN or not call[0] else (call[0], json.dumps(value, ensure_ascii=False))


def _marked(one: str, other: str) -> tuple[Marked, Marked]:
    """Everything from the first differing character to the last is marked."""
    if one == other:
        return Marked(_ends_of(one)), Marked(_ends_of(other))
    start = first_difference(one, other)
    end = first_difference(one[start:][::-1], other[start:][::-1])
    before = ("…" if start > CONTEXT_CHARACTERS else "") + one[max(0, start - CONTEXT_CHARACTERS) : start]
    after = one[len(one) - end :][:CONTEXT_CHARACTERS] + ("…" if end > CONTEXT_CHARACTERS else "")
    return (
        Marked(before, _ends_of(one[start : len(one) - end]), after),
        Marked(before, _ends_of(other[start : len(other) - end]), after),
    )


def _ends_of(text: str) -> str:
    over = len(text) - 2 * CONTEXT_CHARACTERS
    gap = f" [{over:,} characters left out] "
    return text if over <= len(gap) else text[:CONTEXT_CHARACTERS] + gap + text[-CONTEXT_CHARACTERS:]
