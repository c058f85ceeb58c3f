"""A run's tally and overview together, and their checkpoint.

A checkpoint lets a run be resumed without its records, and so lets those be pruned. It is stored: its keys
are the names in `_KEPT`, and a release that changes them raises `VERSION` and reads the older ones.
"""

from collections import deque
from itertools import islice
from typing import Any, Self

import orjson
from pydantic import TypeAdapter

from driftgate.evidence import Record
from driftgate.policy import Policy
from driftgate.verdict.bets import OverBudget, WrongSampler
from driftgate.verdict.overview import Overview
from driftgate.verdict.tally import FailTests, Seen, Tally, Window

VERSION = 1

_KEPT: dict[type, str] = {
    Tally: "outcomes unaudited applied repeats fail enforced evidence against since_gross checked "
    "candidate_failures last_clean waived scoring_fault sampler levels first_token_kl _seeds _sampled "
    "_replies _violating_replies _violating_prompts",
    FailTests: "gross slices failed",
    OverBudget: "_wealth audits violations checks shown_at",
    WrongSampler: "_wealth _total replies shown",
    Window: "_values count",
}
_OVERVIEW = TypeAdapter(Overview)
_AT_ONCE = 5000
"""Fingerprints written in one call, which holds the GIL."""


class Fold:
    def __init__(self, policy: Policy) -> None:
        self.tally = Tally(policy)
        self.overview = Overview()

    @property
    def size(self) -> int:
        return self.overview.audits

    def add(self, record: Record) -> None:
        self.tally.add(record)
        self.overview.add(record, self.tally)

    def checkpoint(self) -> bytes:
        overview = orjson.Fragment(_OVERVIEW.dump_json(self.overview))
        return orjson.dumps({"version": VERSION, "tally": _state(self.tally), "overview": overview})

    @classmethod
    def resumed(cls, policy: Policy, checkpoint: bytes) -> Self:
        """Raises `ValueError` if the checkpoint cannot be read."""
        fold, state = cls(policy), orjson.loads(checkpoint)
        try:
            if state["version"] != VERSION:
                raise ValueError(f"it has version {state['version']!r:.20}, and this release reads {VERSION}")
            _restored(fold.tally, state["tally"])
            fold.overview = _OVERVIEW.validate_python(state["overview"])
        except (LookupError, TypeError) as error:
            raise ValueError("it is incomplete") from error
        return fold


def _state(value: Any) -> Any:
    if names := _KEPT.get(type(value)):
        return {name: _state(getattr(value, name)) for name in names.split()}
    if isinstance(value, Seen):
        pairs = iter(value.items())
        return [
            orjson.Fragment(orjson.dumps(each)) for each in iter(lambda: dict(islice(pairs, _AT_ONCE)), {})
        ]
    if isinstance(value, dict):
        return {name: _state(each) for name, each in value.items()}
    return list(value) if isinstance(value, set | deque) else value


def _restored(fresh: Any, state: Any) -> Any:
    """`fresh` is the same part of an empty tally, which gives the type and what the policy fixes."""
    if isinstance(fresh, FailTests):
        for name in state["slices"]:
            fresh.test_for(name)
    if names := _KEPT.get(type(fresh)):
        for name in names.split():
            setattr(fresh, name, _restored(getattr(fresh, name), state[name]))
        return fresh
    if isinstance(fresh, Seen):
        return Seen(pair for part in state for pair in part.items())
    if isinstance(fresh, dict):
        return type(fresh)({name: _restored(fresh.get(name), each) for name, each in state.items()})
    if isinstance(fresh, deque):
        return deque(state, fresh.maxlen)
    return type(fresh)(state) if isinstance(fresh, set | tuple) else state
