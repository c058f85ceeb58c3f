"""Checkpoints, pruning, and ledgers that earlier releases wrote."""

import json
import random
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sql

from driftgate.core.config import ConfigError
from driftgate.core.evidence import SAMPLING_BETS, Binding, ChoiceResult, Finding, Record, Traits
from driftgate.core.policy import load_policy
from driftgate.core.verdict import Fold, Situation, statement
from driftgate.core.verdict.fold import _KEPT
from driftgate.runs.ledger import Ledger, LedgerError, history
from tests.support.paths import DATA

LEDGERS = DATA / "ledgers"
POLICY = load_policy("default", {"drift": {"action": "log"}})
BINDING = Binding("serve", "", POLICY.hash, "http://c", "http://r", "vllm 1", "vllm 0")


def varied(count, wrong=0.01, seed=0):
    rng = random.Random(seed)
    for at in range(count):
        if rng.random() < 0.05:
            yield Record("skipped", "queue_full", time=at)
            continue
        found = [Finding(rng.choice(["kl", "drift"]), "mean", 1, 0.02, 0.01)] * (rng.random() < wrong)
        measures = {
            "kl": {"mean": rng.random() / 100, "first": 0.0},
            "sampling": dict.fromkeys(SAMPLING_BETS, -0.1),
        }
        yield Record(
            "violation" if found else "clean",
            time=at,
            oldest_open=rng.choice([None, at - 30]),
            traits=Traits(model=rng.choice("ab"), greedy=rng.random() < 0.5),
            findings=found,
            choices=[ChoiceResult(0, 9, 9, "scoring", measures, {}, 0.01, (0.1, None, rng.random()))],
            fingerprint=str(rng.randrange(count)),
            prompt_fingerprint=str(rng.randrange(count)),
            seed_fingerprint=rng.choice([None, str(at)]),
        )


def folded(records, fold=None):
    fold = fold or Fold(POLICY)
    for record in records:
        fold.add(record)
    return fold


def shown(fold):
    return (
        statement(fold.tally, Situation(1000)),
        fold.overview,
        fold.tally.wealth,
        fold.tally.enforced.failed,
    )


@pytest.mark.parametrize("wrong", [0, 0.02, 0.2])
@pytest.mark.parametrize("cut", [0, 37, 1100])
def test_a_fold_goes_on_from_its_checkpoint_as_if_it_had_never_stopped(wrong, cut):
    records = list(varied(1500, wrong))
    resumed = Fold.resumed(POLICY, folded(records[:cut]).checkpoint())
    assert shown(folded(records[cut:], resumed)) == shown(folded(records))


def test_a_checkpoint_holds_all_that_the_policy_does_not_fix():
    tally = Fold(POLICY).tally
    for_pass = tally.as_audited, tally.as_audited.replies, tally.as_audited.traffic, tally.order
    for part in (tally, tally.fail, tally.fail.gross, tally.sampler, *for_pass):
        names = set(getattr(part, "__slots__", None) or vars(part))
        assert names - {"policy", "_rules", "_threshold", "_factors", "budget"} == set(
            _KEPT[type(part)].split()
        )


def test_a_checkpoint_opens_in_a_release_with_more_slices_and_loses_no_model():
    records = [Record("clean", traits=Traits(model=f"m{at}")) for at in range(30)]
    state = json.loads(folded(records).checkpoint())
    del state["tally"]["fail"]["slices"]["control"]
    resumed = Fold.resumed(POLICY, json.dumps(state).encode())
    resumed.add(Record("clean", traits=Traits(drawn=("control",))))
    slices = statement(resumed.tally, Situation(0))["slices"]
    assert {slices[name]["audits"] for name in ("control", "model=m0", "model=m29")} == {1}


def test_pruning_deletes_old_records_and_leaves_the_verdict(location):
    records = list(varied(2500, wrong=0.2))
    with closing(Ledger(location)) as ledger:
        run, _ = ledger.append(ledger.open_run(BINDING, POLICY, resume=True), records[:2400])
        assert sum(history.prune(ledger, before=2300)) == 2300
        ledger.append(run, records[2400:])
        assert list(ledger.records(run.id)) == records[2300:]
        assert shown(history.load(ledger, run.id, POLICY)) == shown(folded(records))
        with ledger.database.writing() as db:
            db.exec_driver_sql("DELETE FROM checkpoints")
        with pytest.raises(LedgerError, match="lacks record 1"):
            history.load(ledger, run.id, POLICY)


def test_a_run_that_cannot_be_folded_is_kept_and_the_others_are_pruned(location):
    with closing(Ledger(location)) as ledger:
        whole, holed = (
            ledger.append(ledger.open_run(BINDING, POLICY, False), list(varied(5)))[0] for _ in range(2)
        )
        with ledger.database.writing() as db:
            db.exec_driver_sql(f"DELETE FROM audits WHERE run = '{holed.id}' AND position = 2")
        assert sum(history.prune(ledger, before=100)) == 5
        assert [len(list(ledger.records(run.id))) for run in (whole, holed)] == [0, 4]


def test_reading_a_database_that_holds_no_ledger_creates_none(location):
    with closing(Ledger(location)) as empty:
        if empty.path:
            empty.path.touch()
        with (
            pytest.raises(ConfigError, match="there is no ledger at"),
            history.open_existing(location) as ledger,
        ):
            ledger.runs()
        with empty.database.reading() as db:
            assert sql.inspect(db).get_table_names() == []


@pytest.mark.parametrize(("name", "kept"), [("format-1.sql", 6), ("format-2-pruned.sql", 3)])
def test_a_stored_ledger_opens_whole(tmp_path, name, kept):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((LEDGERS / name).read_text())
    with closing(Ledger(str(tmp_path / "old.db"))) as ledger:
        run, policy = ledger.latest_run("serve", "")
        assert [record.outcome for record in ledger.records(run.id)] == ["violation"] * kept
        stated = statement(history.load(ledger, run.id, policy).tally, Situation(0))
        assert (stated["verdict"], stated["audits"]["violation"]) == ("fail", 6)
        assert ledger.open_run(run.binding, policy, resume=True).tripped
        assert ledger.append(run, [Record("clean")])[0].size == 7
