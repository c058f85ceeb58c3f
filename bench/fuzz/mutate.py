"""A mutation that keeps JSON valid. Random bytes seldom get past the parser to the code that reads values."""

import json
import math
import random
from collections.abc import Iterator
from typing import Any

ODD: tuple[Any, ...] = (None, True, False, 0, -1, 1, 0.5, 2**63, 10**400, 1e308, math.inf, math.nan)
ODD += ("", "x", "\ud800", "\x00", "²", "9" * 5000, "token_id:²", "0001-01-01T00:00:00+23:59", "{}", "[1]")
ODD += ([], [None], [[]], [{}], ["x"], [-1], {}, {"": None}, {"type": []})


def with_odd_value(data: bytes, rng: random.Random) -> bytes | None:
    """With one value in the JSON of the whole or of one line changed. None if it picks no JSON."""
    lines = data.split(b"\n") if rng.random() < 0.8 else [data]
    at = rng.choice([at for at, line in enumerate(lines) if b"{" in line] or [0])
    start = max(0, lines[at].find(b"{"))
    try:
        value = json.loads(lines[at][start:])
        change(value, rng)
        lines[at] = lines[at][:start] + json.dumps(value).encode()
    except (ValueError, RecursionError):
        return None
    return b"\n".join(lines)


def change(value: Any, rng: random.Random) -> None:
    """In place: delete one member, or replace it with an odd value or with a copy of another."""
    if not (places := list(_places(value))):
        return
    (holder, key), (other, other_key) = rng.choices(places, k=2)
    if (draw := rng.random()) < 0.15:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(other[other_key] if draw < 0.3 else rng.choice(ODD)))


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    keys = value if isinstance(value, dict) else range(len(value))[:3] if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])
