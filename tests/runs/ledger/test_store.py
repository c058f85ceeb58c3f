import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from driftgate.core.evidence import Binding, Finding, Record
from driftgate.core.policy import load_policy
from driftgate.runs.ledger import Ledger, LedgerError, OtherBuild, search

POLICY = load_policy("default")
BINDING = Binding("serve", "", POLICY.hash, "http://c", "http://r", "vllm 1", "vllm 0")


@pytest.fixture
def ledger(location):
    ledger = Ledger(location)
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


def test_a_later_format_is_refused_and_left_alone(ledger, location):
    ledger.prepare()
    with ledger.database.writing() as db:
        db.exec_driver_sql("UPDATE driftgate_format SET version = 99")
    with pytest.raises(LedgerError, match="has format 99, and this release reads up to 2"):
        Ledger(location).prepare()


def test_a_record_that_is_sent_twice_is_stored_once(ledger):
    run, records = ledger.open_run(BINDING, POLICY, resume=True), [Record("clean") for _ in range(3)]
    ledger.append(run, records[:2])
    now, new = ledger.append(run, records)
    assert (now.size, new) == (3, 1)
    assert list(ledger.with_positions(run.id)) == list(enumerate(records, 1))
    assert [each.record for each in search.by_audit_id(ledger, records[0].id[:12])] == records[:1]


def test_proxies_that_start_and_write_at_once_share_one_run(location):
    def write(_):
        with closing(Ledger(location)) as ledger:
            run = ledger.open_run(BINDING, POLICY, resume=True)
            return run.id, max(ledger.append(run, [Record("clean")])[0].size for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        ids, sizes = zip(*pool.map(write, range(4)), strict=True)
    assert (len(set(ids)), max(sizes)) == (1, 40)


def test_two_builds_cannot_both_claim_a_run_that_began_before_either_answered(ledger):
    run = ledger.open_run(replace(BINDING, candidate=None), POLICY, resume=True)
    ledger.append(replace(run, binding=BINDING), [])
    with pytest.raises(OtherBuild):
        ledger.append(replace(run, binding=replace(BINDING, candidate="vllm 2")), [Record("clean")])


def test_proxies_that_hear_of_one_revision_start_one_run(ledger):
    old = ledger.open_run(BINDING, POLICY, resume=True)
    first, second, third = (ledger.start_successor(old.id, BINDING, POLICY, revision) for revision in "aab")
    assert old.id != first.id == second.id != third.id
    assert ledger.open_run(BINDING, POLICY, resume=True).id == third.id


def test_another_programs_file_is_refused_and_left_alone(tmp_path):
    with sqlite3.connect(tmp_path / "other.db") as db:
        db.execute("CREATE TABLE runs (x)")
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    for name, message in (("other.db", "not a driftgate ledger"), ("notes.txt", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(LedgerError, match=message):
            Ledger(str(tmp_path / name)).prepare()
        assert (tmp_path / name).read_bytes() == before
