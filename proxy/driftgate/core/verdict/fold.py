"""`Fold` holds all that is computed from a run's records, and can save it as a checkpoint.

With a checkpoint, a run can resume without its records, so old records can be deleted. The ledger stores the
checkpoint, whose keys are the attribute names in `_KEPT`. To change a key, increase `VERSION` and convert
older checkpoints in `upgrade.py`. A new slice needs no new version, since a missing slice starts empty.
"""

from collections import Counter, deque
from itertools import islice
from typing import Any, Self

import msgspec
from pydantic import TypeAdapter

from driftgate.core.evidence import Record
from driftgate.core.policy import Policy
from driftgate.core.verdict.bets import OverBudget, WrongSampler
from driftgate.core.verdict.culprits import Culprits
from driftgate.core.verdict.fail_tests import FailTests
from driftgate.core.verdict.kinds import SampledRequest, Traffic
from driftgate.core.verdict.overview import Overview
from driftgate.core.verdict.passing import ArrivalOrder, Contribution, PassEvidence, UnderBudget
from driftgate.core.verdict.surprise import Surprise
from driftgate.core.verdict.tally import Fingerprints, Tally
from driftgate.core.verdict.upgrade import from_version_1

VERSION = 2

_KEPT: dict[type, str] = {
    Tally: "outcomes unaudited applied repeats fail enforced as_audited as_arrived order neutral controls "
    "unverified tokens_scored since_gross last_clean waived scoring_fault sampler levels first_token_kl "
    "surprise _surprise_gains cache_fault shared steps_over_share culprits "
    "baseline baseline_rounds since_contradiction audited_itself drilled "
    "_seeds _sampled _replies _violating_replies _violating_prompts _later_steps",
    FailTests: "gross slices failed",
    Culprits: "named everybody _rest _violations _audits _gross",
    OverBudget: "_wealth audits violations checks shown_at",
    WrongSampler: "_wealth _total replies shown",
    Surprise: "_wealth _within replies tokens excess _squares shown supporting",
    PassEvidence: "replies requests traffic controls",
    UnderBudget: "audits against lapses since_lapse _bad_at",
    Traffic: "latest ever",
    ArrivalOrder: "waiting filed oldest_open",
}
"""For each class inside a tally, the attributes that a checkpoint stores."""
_IF_ABSENT: dict[str, Any] = {
    "surprise": {},
    "_surprise_gains": [],
    "cache_fault": None,
    "shared": {},
    "baseline": {},
    "baseline_rounds": 0,
    "since_contradiction": None,
    "audited_itself": False,
    "drilled": False,
    "steps_over_share": 0,
    "culprits": {},
    "_later_steps": [],
}
"""Default values for the attributes of a tally that older checkpoints lack."""
_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    "latest": TypeAdapter(list[SampledRequest]),
    "ever": TypeAdapter(list[tuple[SampledRequest, int]]),
    "waiting": TypeAdapter(list[tuple[float, int, Contribution]]),
}
"""For the attributes that hold named tuples, which JSON would bring back as plain lists."""
_OVERVIEW = TypeAdapter(Overview)
_FINGERPRINTS_PER_BATCH = 5000
"""Encoding holds the GIL, so fingerprints are encoded in batches, and other threads can run in between."""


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
        return msgspec.json.encode({"version": VERSION, "tally": _dump(self.tally), "overview": overview})

    @classmethod
    def resumed(cls, policy: Policy, checkpoint: bytes) -> Self:
        """Raises `ValueError` if the checkpoint cannot be read."""
        fold, state = cls(policy), msgspec.json.decode(checkpoint)
        try:
            version = state["version"]
            if version not in (1, VERSION):
                raise ValueError(f"it has version {version!r:.20}, and this release reads up to {VERSION}")
            _restored(
                fold.tally, _IF_ABSENT | (from_version_1(state["tally"]) if version == 1 else state["tally"])
            )
            if "culprits" not in state["tally"]:
                for culprits in fold.tally.culprits.values():
                    culprits.everybody = fold.tally.enforced.failed
            fold.overview = _OVERVIEW.validate_python(state["overview"])
        except (LookupError, TypeError) as error:
            raise ValueError("it is incomplete") from error
        return fold


def _dump(value: Any, attribute: str = "") -> Any:
    """A tally, or one `attribute` somewhere inside it, as data that JSON can hold."""
    if adapter := _ADAPTERS.get(attribute):
        return msgspec.Raw(adapter.dump_json(list(value.items() if isinstance(value, Counter) else value)))
    if names := _KEPT.get(type(value)):
        return {name: _dump(getattr(value, name), name) for name in names.split()}
    if isinstance(value, Fingerprints):
        pairs = iter(value.items())
        batches = iter(lambda: dict(islice(pairs, _FINGERPRINTS_PER_BATCH)), {})
        return [msgspec.Raw(msgspec.json.encode(batch)) for batch in batches]
    if isinstance(value, dict):
        return {name: _dump(each) for name, each in value.items()}
    return list(value) if isinstance(value, set | deque) else value


def _restored(fresh: Any, state: Any, attribute: str = "") -> Any:
    """Reverses `_dump`. `fresh` is the same part of an empty tally: it gives the type and the settings."""
    if adapter := _ADAPTERS.get(attribute):
        state = adapter.validate_python(state)
        if isinstance(fresh, Counter):
            return Counter(dict(state))
    if isinstance(fresh, FailTests):
        for name in state["slices"]:
            fresh.test_for(name)  # creates the slices of models and replicas, which an empty tally lacks
    if names := _KEPT.get(type(fresh)):
        for name in names.split():
            setattr(fresh, name, _restored(getattr(fresh, name), state[name], name))
        return fresh
    if isinstance(fresh, Fingerprints):
        return Fingerprints(pair for part in state for pair in part.items())
    if isinstance(fresh, dict):
        return type(fresh)({**fresh, **{name: _restored(fresh.get(name), state[name]) for name in state}})
    if isinstance(fresh, deque):
        return deque(state, fresh.maxlen)
    return type(fresh)(state) if isinstance(fresh, set | tuple) else state
