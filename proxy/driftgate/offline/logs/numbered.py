"""Lists that a tracer spreads over numbered attributes, such as `gen_ai.prompt.0.role`."""

import re
from collections import defaultdict

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.record import Problem, RecordError

_NUMBER_AND_NAME = re.compile(r"([0-9]{1,9})\.(.+)")


def numbered(attributes: Json, prefix: str) -> list[Json]:
    """The items under `prefix`, in the order of their numbers. Each has the names that follow its number."""
    items: defaultdict[int, Json] = defaultdict(dict)
    for name, value in attributes.items():
        if name.startswith(f"{prefix}.") and (match := _NUMBER_AND_NAME.fullmatch(name, len(prefix) + 1)):
            items[int(match[1])][match[2]] = value
    if items and max(items) >= len(items):
        raise RecordError(Problem.TRUNCATED, "The span's numbered messages or tools have a gap.")
    return [items[number] for number in range(len(items))]
