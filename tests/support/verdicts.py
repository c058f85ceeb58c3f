"""Made-up records, and the verdicts that they add up to."""

import itertools

from driftgate.core.evidence import ChoiceResult, Finding, Record, Traits
from driftgate.core.policy import CHECK_NAMES, load_policy
from driftgate.core.verdict import Situation, Tally, statement

DEFAULT = load_policy("default")
NUMBERS = itertools.count()


def record(outcome="clean", check="kl", gross=False, traits=None, **fields):
    fields = {"fingerprint": str(next(NUMBERS)), "time": 0} | fields
    findings = [Finding(check, "measure", 0, 1, 0.5, gross=gross)] * (outcome == "violation")
    choices = [
        ChoiceResult(0, 40, 40, "scoring", {name: {} for name in CHECK_NAMES if name != "agreement"}, {})
    ]
    choices *= outcome not in ("skipped", "error")
    return Record(outcome, findings=findings, choices=choices, traits=Traits(**traits or {}), **fields)


def many(count, outcome="clean", **fields):
    return [record(outcome, **fields) for _ in range(count)]


def fold(records, policy=DEFAULT):
    tally = Tally(policy)
    for each in records:
        tally.add(each)
    return tally


def verdict(records, policy=DEFAULT, now=0, **situation):
    return statement(fold(records, policy), Situation(now, **situation))


def codes(stated):
    return stated["verdict"], [reason["code"] for reason in stated["reasons"]]


def ever(records):
    """Every verdict that could have been read on the way."""
    tally, read = Tally(DEFAULT), set()
    for each in records:
        tally.add(each)
        read.add(statement(tally, Situation(0))["verdict"])
    return read
