"""The detection benchmark's plot, as SVG."""

import math
from collections.abc import Sequence
from html import escape

LEFT, WIDTH, ROW, TOP = 250, 400, 24, 76
MARKS = (
    '<circle r="5" fill="#0b61a4" transform="translate({x} {y})"/>',
    '<rect x="-3" y="-3" width="6" height="6" fill="#d55e00" transform="translate({x} {y})"/>',
    '<path d="M0-4L4 3H-4Z" fill="#777" transform="translate({x} {y})"/>',
    '<path d="M-3-3L3 3M-3 3L3-3" stroke="#009e73" stroke-width="2" transform="translate({x} {y})"/>',
    '<circle r="4" fill="none" stroke="#cc79a7" stroke-width="2" transform="translate({x} {y})"/>',
)


def dot_plot(rows: dict[str, list[float]], methods: Sequence[str], limit: int, first_honest: int) -> str:
    def x_of(audits: float) -> float:
        return LEFT + WIDTH + 70 if audits == math.inf else LEFT + WIDTH * math.log(audits) / math.log(limit)

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'

    bottom, right = TOP + ROW * (len(rows) + 1), LEFT + WIDTH + 130
    parts = [
        f'<rect width="{right}" height="{bottom}" fill="#fff"/>',
        text(10, 20, "Median audits to fail. Left is better for a fault.", "start"),
    ]
    for at, method in enumerate(methods):
        parts += [MARKS[at].format(x=140 + 125 * at, y=38), text(150 + 125 * at, 42, method, "start")]
    for tick in (1, 2, 3, 5, 10, 20, limit, math.inf):
        parts += [
            text(x_of(tick), TOP - 8, "never" if tick == math.inf else str(tick)),
            f'<path d="M{x_of(tick):.0f} {TOP}V{bottom}" stroke="#eee"/>',
        ]
    parts.append(
        text(10, TOP + ROW * first_honest + 18, "Honest candidates, which should never fail:", "start")
    )
    for number, (name, values) in enumerate(rows.items()):
        y = TOP + ROW * (number + (number >= first_honest)) + ROW // 2
        parts += [text(LEFT - 14, y + 4, name, "end"), f'<path d="M{LEFT} {y}H{right - 10}" stroke="#eee"/>']
        for at, value in enumerate(values):
            tied = [other for other, each in enumerate(values) if each == value]
            parts.append(
                MARKS[at].format(x=round(x_of(value) + 10 * (tied.index(at) - (len(tied) - 1) / 2)), y=y)
            )
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" height="{bottom}" {font}>'
    return "\n".join([head, *parts, "</svg>\n"])
