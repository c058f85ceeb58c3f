"""A run's tally and overview together, and their checkpoint.

A checkpoint lets a run be resumed without its records, and so lets those be pruned. It is stored: its keys
are the names in `_KEPT`, and a release that changes them raises `VERSION` and upgrades the older ones.
A slice that a checkpoint lacks starts empty, so a new slice needs no new version.
"""

from collections import Counter, deque
from itertools import islice
from typing import Any, Self

import msgspec
from pydantic import TypeAdapter

from driftgate.evidence import Record
from driftgate.policy import Policy
from driftgate.verdict.arrival import ArrivalOrder
from driftgate.verdict.bets import OverBudget, WrongSampler
from driftgate.verdict.kinds import Served, Traffic
from driftgate.verdict.overview import Overview
from driftgate.verdict.passing import Bearing, PassEvidence, UnderBudget
from driftgate.verdict.tally import FailTests, Seen, Tally
from driftgate.verdict.upgrade import from_version_1

VERSION = 2

_KEPT: dict[type, str] = {
    Tally: "outcomes unaudited applied repeats fail enforced as_audited as_arrived order neutral controls "
    "unverified tokens_scored since_gross last_clean waived scoring_fault sampler levels first_token_kl "
    "_seeds _sampled _replies _violating_replies _violating_prompts",
    FailTests: "gross slices failed",
    OverBudget: "_wealth audits violations checks shown_at",
    WrongSampler: "_wealth _total replies shown",
    PassEvidence: "replies requests traffic controls",
    UnderBudget: "audits against lapses since_lapse _bad_at",
    Traffic: "latest ever",
    ArrivalOrder: "waiting filed oldest_open",
}
_TYPED: dict[tuple[type, str], TypeAdapter[Any]] = {
    (Traffic, "latest"): TypeAdapter(list[Served]),
    (Traffic, "ever"): TypeAdapter(list[tuple[Served, int]]),
    (ArrivalOrder, "waiting"): TypeAdapter(list[tuple[float, int, Bearing]]),
}
"""The parts that hold named tuples, which JSON alone cannot bring back."""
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
        overview = msgspec.Raw(_OVERVIEW.dump_json(self.overview))
        return msgspec.json.encode({"version": VERSION, "tally": _state(self.tally), "overview": overview})

    @classmethod
    def resumed(cls, policy: Policy, checkpoint: bytes) -> Self:
        """Raises `ValueError` if the checkpoint cannot be read."""
        fold, state = cls(policy), msgspec.json.decode(checkpoint)
        try:
            version = state["version"]
            if version not in (1, VERSION):
                raise ValueError(f"it has version {version!r:.20}, and this release reads up to {VERSION}")
            _restored(fold.tally, from_version_1(state["tally"]) if version == 1 else state["tally"])
            fold.overview = _OVERVIEW.validate_python(state["overview"])
        except (LookupError, TypeError) as error:
            raise ValueError("it is incomplete") from error
        return fold


def _state(value: Any) -> Any:
    if names := _KEPT.get(type(value)):
        return {name: _part_state(value, name) for name in names.split()}
    if isinstance(value, Seen):
        pairs = iter(value.items())
        return [
            msgspec.Raw(msgspec.json.encode(each)) for each in iter(lambda: dict(islice(pairs, _AT_ONCE)), {})
        ]
    if isinstance(value, dict):
        return {name: _state(each) for name, each in value.items()}
    return list(value) if isinstance(value, set | deque) else value


def _part_state(owner: Any, name: str) -> Any:
    part = getattr(owner, name)
    if adapter := _TYPED.get((type(owner), name)):
        return msgspec.Raw(adapter.dump_json(list(part.items() if isinstance(part, Counter) else part)))
    return _state(part)


def _restored_part(owner: Any, name: str, state: Any) -> Any:
    fresh = getattr(owner, name)
    if adapter := _TYPED.get((type(owner), name)):
        state = adapter.validate_python(state)
        if isinstance(fresh, Counter):
            return Counter(dict(state))
    return _restored(fresh, state)


def _restored(fresh: Any, state: Any) -> Any:
    """`fresh` is the same part of an empty tally, which gives the type and what the policy fixes."""
    if isinstance(fresh, FailTests):
        for name in state["slices"]:
            fresh.test_for(name)
    if names := _KEPT.get(type(fresh)):
        for name in names.split():
            setattr(fresh, name, _restored_part(fresh, name, state[name]))
        return fresh
    if isinstance(fresh, Seen):
        return Seen(pair for part in state for pair in part.items())
    if isinstance(fresh, dict):
        return type(fresh)({**fresh, **{name: _restored(fresh.get(name), state[name]) for name in state}})
    if isinstance(fresh, deque):
        return deque(state, fresh.maxlen)
    return type(fresh)(state) if isinstance(fresh, set | tuple) else state
