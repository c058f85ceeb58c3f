"""Listing runs and audits, and finding them by the ids that people have."""

import json
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

from driftgate.cli import main
from driftgate.core.evidence import Record, Traits
from driftgate.runs.ledger import Ledger, history, index, search
from driftgate.runs.ledger.index import Filter
from driftgate.runs.ledger.schema import runs
from tests.runs.report.pages import audit, clean, store
from tests.support.process import driftgate

DAY = 86_400
ODD = "50%_\0'model"


def mixed():
    records = [audit(0.02 if at % 40 == 0 else 0.001, model=ODD if at % 3 else "lab") for at in range(240)]
    for at, each in enumerate(records):
        each.traits.replica, each.traits.cache_hit = f"gpu{at % 4}", at % 5 == 0
        each.request_id, each.reply_id = f"req-{at}", f"chatcmpl-{at:04}-a6888ede"
    return [*records, Record("skipped", "too_long", traits=Traits(replica="gpu0"))]


def all_pages(ledger, run, wanted):
    ids, before = [], None
    while page := search.listed(ledger, ledger.run(run), wanted, before)[: search.PAGE]:
        ids, before = ids + [each.record.id for each in page], page[-1].position
    return ids[::-1]


def drop_index(location):
    """As in a ledger that an older release wrote."""
    with closing(Ledger(location)) as ledger, ledger.database.writing() as db:
        index.table.drop(db)


@pytest.mark.parametrize("older", [False, True])
def test_each_filter_pages_through_exactly_its_audits(location, older):
    store(location, mixed())
    run = store(location, records := mixed())
    if older:
        drop_index(location)
    cases = {
        Filter(): lambda each: True,
        Filter(outcome="skipped"): lambda each: each.reason,
        Filter(check="kl"): lambda each: each.findings,
        Filter(check="text"): lambda each: False,
        Filter(slice="cache_hit", replica="gpu1"): lambda each: (
            each.traits.cache_hit and each.traits.replica == "gpu1"
        ),
        Filter(slice="replica=gpu2"): lambda each: each.traits.replica == "gpu2",
        Filter(model=ODD): lambda each: each.traits.model == ODD,
        Filter(slice="%"): lambda each: False,
    }
    with closing(Ledger(location)) as ledger:
        assert search.catch_up(ledger)
        for wanted, matches in cases.items():
            assert all_pages(ledger, run, wanted) == [each.id for each in records if matches(each)]
        assert search.names_in(ledger, ledger.run(run), "replica") == ["gpu0", "gpu1", "gpu2", "gpu3"]


def test_the_index_follows_writes_and_pruning_with_no_gap(location):
    run = store(location, clean(250, age=DAY))
    drop_index(location)
    with closing(Ledger(location)) as ledger:
        new = clean(3)
        for each in new:
            ledger.append(ledger.run(run), [each])
        assert len(all_pages(ledger, run, Filter())) == 253
        assert sum(history.prune(ledger, time.time() - DAY / 2)) == 250
        with ledger.database.reading() as db:
            assert len(db.execute(index.table.select()).all()) == 3
        assert all_pages(ledger, run, Filter()) == [each.id for each in new]


def test_an_audit_is_found_by_any_of_its_ids_or_their_start(location):
    store(location, records := mixed())
    wanted = records[12]
    with closing(Ledger(location)) as ledger:

        def found(text):
            return {each.record.id for each in search.by_any_id(ledger, text)}

        assert [found(text) for text in (wanted.id[:10], "req-12", "chatcmpl-0012")] == [{wanted.id}] * 3
        assert found("chatcmpl-001") == {each.id for each in records[10:20]}
        assert [found(text) for text in ("req-1000", "req-", "chatcmpl-0012-a688")] == [set()] * 3
        assert [found(text) for text in ("", "%", "req_12", "\0", "req-12 ", "x" * 9000)] == [set()] * 6


@pytest.mark.slow
def test_explain_takes_a_customers_id_and_says_when_that_is_not_enough(location):
    store(location, records := mixed())
    drop_index(location)
    printed = driftgate("explain", "req-40", "--ledger", location).stdout
    assert (records[40].id in printed, "replica: gpu0" in printed) == (True, True)
    for text, words in (("chatcmpl-00", "several audits"), ("req-none", "Only a sample")):
        done = driftgate("explain", text, "--ledger", location)
        assert (done.returncode, words in done.stderr) == (2, True)


@pytest.mark.slow
def test_runs_says_what_each_concluded_and_when_and_follows_new_audits(location):
    def listed(*flags):
        return json.loads(driftgate("runs", "--json", "--ledger", location, *flags).stdout)["runs"]

    yesterday, wrong = clean(300, age=DAY), [audit(0.02, time=at) for at in range(1, 9)]
    ids = [
        store(location, yesterday, name="v1"),
        store(location, wrong, name="\x1b[31mv2"),
        store(location, []),
    ]
    empty, failed, passed = listed()
    assert [(each["id"], each["verdict"]) for each in (passed, failed, empty)] == list(
        zip(ids, ["pass", "fail", "undecided"], strict=True)
    )
    assert (passed["concluded"], failed["concluded"], empty["concluded"]) == (yesterday[-1].time, 3, None)
    assert [each["measures"]["mean_kl"] for each in (passed, failed)] == pytest.approx([0.001, 0.02])
    with closing(Ledger(location)) as ledger:
        ledger.append(ledger.run(ids[0]), [audit(0.02) for _ in range(20)])
    assert [each["verdict"] for each in listed("--run", ids[0][:8])] == ["fail"]
    table = driftgate("runs", "--ledger", location).stdout
    assert (all(each in table for each in ids), "\x1b" in table) == (True, False)


def test_a_start_that_fits_two_runs_is_refused(tmp_path):
    location = str(tmp_path / "ledger.db")
    store(location, []), store(location, [])
    with closing(Ledger(location)) as ledger, ledger.database.writing() as db:
        db.execute(runs.update().values(id="abc" + runs.c.id))
    done = CliRunner().invoke(main, ["export", "--ledger", location, "--run", "abc"])
    assert (done.exit_code, "several runs" in done.output) == (2, True)
