"""A long run, made of a few real records and judged by the real verdict."""

from dataclasses import replace
from itertools import count, cycle, islice

from driftgate.core.policy import load_policy
from driftgate.core.verdict import Situation, Tally, statement

POLICY = load_policy("default")

ONE_IN = 5
"""One client in this many gets a changed reply."""

LENGTH = 1100
"""Over three times what a pass needs, and longer than the verdict's window of recent audits."""

_decisions = {}
"""Many faults leave the same records, such as skips, and the same records make the same run."""


def first_decision(changed, clean, unchanged=()):
    """The run's first verdict that is not `undecided`, if it has one.

    The `changed` records take turns at being every fifth. The others are the `unchanged` ones, once each and
    spread among the first turns, and otherwise the `clean` ones.
    """
    parts = [[_timeless(record) for record in part] for part in (changed, clean, unchanged)]
    if (key := repr(parts)) not in _decisions:
        _decisions[key] = _run(*parts)
    return _decisions[key]


def _timeless(record):
    """Without its place among the audits that really ran. Its draws stay its own, even if it had no seed."""
    drew = any(choice.measures.keys() & {"sampling", "surprise"} for choice in record.choices)
    return replace(
        record,
        id="",
        time=0,
        oldest_open=None,
        outran=0,
        traits=replace(record.traits, load=0),
        fingerprint=record.fingerprint and "reply",
        prompt_fingerprint=record.prompt_fingerprint and "prompt",
        conversation=record.conversation and "conversation",
        seed_fingerprint=record.seed_fingerprint or (record.id if drew else None),
    )


def _run(changed, clean, unchanged):
    """A record that is used again stands for another request with the same outcome, so it gets fresh
    fingerprints. Its draws are not fresh, so it keeps its seed, and the sampler's test counts it once."""
    tally, clean, names = Tally(POLICY), cycle(clean), map(str, count())

    def add(records):
        for record, name in zip(records, names, strict=False):
            fresh = {
                key: name
                for key in ("fingerprint", "prompt_fingerprint", "conversation")
                if getattr(record, key)
            }
            tally.add(replace(record, id=name, **fresh))

    def verdict():
        return statement(tally, Situation(0))["verdict"]

    for turn, record in zip(range(LENGTH // ONE_IN), cycle(changed)):
        others = unchanged[turn :: len(changed)] if turn < len(changed) else []
        for each in (*others, record):
            # No clean audit takes a pass away, so a pass at any moment is still there when this is read.
            if (decision := verdict()) != "undecided":
                return decision
            add([each])
        add(islice(clean, max(0, ONE_IN - 1 - len(others))))
    return verdict()
