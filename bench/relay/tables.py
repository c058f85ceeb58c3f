"""Markdown for the docs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    number: int
    what: str
    figure: str
    limit: str
    met: bool
    sound: bool = True
    """The audits behind the figure were clean."""

    @property
    def row(self) -> list[str]:
        result = "met" if self.met else "MISSED"
        return [*map(str, self[:4]), result if self.sound else "MISSED: audits were not clean"]


def at_most(number: int, what: str, value: float, limit: float, sound: bool = True) -> Target:
    return Target(number, what, f"{value:.2f}", f"{limit:g}", value <= limit, sound)


def cell(value: float | None, decimals: int = 0) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"


def show(title: str, method: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (heads, *rows)]
    lines.insert(1, "|---" * len(heads) + "|")
    print(f"### {title}\n\n{method}\n", *lines, "", sep="\n", flush=True)
