"""How numbers, times and users' text are written on a page or a terminal."""

import math
import re
import unicodedata
from datetime import UTC, datetime

_JOINERS = "\u200c\u200d"
_FLAG = re.compile("(\U0001f3f4[\U000e0061-\U000e007a]{4,6}\U000e007f)")
"""A flag emoji that is spelled with Unicode tag characters. Anywhere else, those characters hide text."""


def figure(value: float) -> str:
    """Two significant digits, or a whole number."""
    if not math.isfinite(value) or not value:
        return f"{value:g}"
    if 10 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    digits, _, power = f"{value:.2g}".partition("e")
    return f"{digits}e{int(power)}" if power else digits


def when(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3600, "minutes": 60}
    name, size = next(((name, size) for name, size in units.items() if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {name}"


def legible(text: str) -> str:
    """Escapes every character that cannot be seen, for a name or a difference in which each one matters."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def prose(text: str, keep: str = "\n\t") -> str:
    """Like `legible`, but keeps what scripts and emoji are written with: joiners, and every kind of space."""

    def shown(each: str) -> str:
        kept = each in keep or each in _JOINERS or unicodedata.category(each) in ("Zs", "Cn")
        return each if kept else legible(each)

    return "".join(part if at % 2 else "".join(map(shown, part)) for at, part in enumerate(_FLAG.split(text)))
