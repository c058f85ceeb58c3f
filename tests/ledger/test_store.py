import sqlite3
from dataclasses import replace

import pytest

from driftgate.evidence import Binding, Finding, Record
from driftgate.ledger import Ledger, LedgerError
from driftgate.policy import load_policy

POLICY = load_policy("default")
BINDING = Binding("serve", "", POLICY.hash, "http://c", "http://r", "vllm 1", "vllm 0")


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(f"sqlite:///{tmp_path}/a ledger?.db")
    yield ledger
    ledger.close()


def test_records_come_back_whole_and_in_order(ledger):
    run = ledger.open_run(BINDING, POLICY, resume=True)
    records = [
        Record("violation", findings=[Finding("kl", "mean KL", 3, 0.5, 0.1, (3, 1), True)]),
        Record("clean"),
    ]
    ledger.append(run, records)
    assert list(ledger.records(run.id)) == records


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({}, True),
        ({"candidate": None, "reference": None}, True),
        ({"candidate": "vllm 2"}, False),
        ({"reference": "vllm 2"}, False),
        ({"name": "sha256:1"}, False),
        ({"policy_hash": "other"}, False),
        ({"candidate_url": "http://other"}, False),
        ({"command": "replay"}, False),
    ],
)
def test_a_run_is_resumed_unless_something_known_about_it_differs(ledger, change, same):
    first = ledger.open_run(BINDING, POLICY, resume=True)
    assert (ledger.open_run(replace(BINDING, **change), POLICY, resume=True).id == first.id) == same


def test_a_later_format_is_refused_and_left_alone(ledger):
    ledger.prepare()
    with sqlite3.connect(ledger.path) as db:
        db.execute("UPDATE driftgate_format SET version = 99")
    with pytest.raises(LedgerError, match="has format 99, and this release reads up to 2"):
        Ledger(str(ledger.path)).prepare()


def test_another_programs_file_is_refused_and_left_alone(tmp_path):
    with sqlite3.connect(tmp_path / "other.db") as db:
        db.execute("CREATE TABLE runs (x)")
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    for name, message in (("other.db", "not a driftgate ledger"), ("notes.txt", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(LedgerError, match=message):
            Ledger(str(tmp_path / name)).prepare()
        assert (tmp_path / name).read_bytes() == before
