"""A ledger that hangs, is restored from a backup, or holds another build's run."""

import asyncio
import os
import signal
from contextlib import closing, contextmanager
from dataclasses import replace

import psycopg
import pytest

from driftgate.core.config import ConfigError
from driftgate.runs.ledger import Ledger
from driftgate.runs.recorder import Recorder
from driftgate.runs.run import Run
from tests.runs.ledger.test_store import BINDING, POLICY
from tests.runs.report.pages import audit
from tests.support.servers import until

NEW_BUILD = replace(BINDING, candidate="vllm 2")


@pytest.fixture
def start_recorder(stack):
    async def start(location, binding=BINDING):
        recorder = Recorder(Ledger(location), POLICY, binding, resume=True)
        await recorder.start()
        stack.push_async_callback(recorder.close)
        await until(lambda: recorder.run.loaded)
        return recorder

    return start


async def add(recorder, records):
    for record in records:
        recorder.add(recorder.run, record, recorded := asyncio.Event())
    await asyncio.wait_for(recorded.wait(), 30)
    await recorder.settle()


def violations():
    return [audit(0.9) for _ in range(6)]


@contextmanager
def frozen(location):
    """Stops the server processes of this database's connections. The kernel still acknowledges."""
    others = """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
                AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
    with psycopg.connect(location) as db:
        pids = [pid for (pid,) in db.execute(others)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@pytest.mark.services
async def test_a_connection_that_hangs_is_given_up(start_recorder, database, monkeypatch):
    monkeypatch.setattr("driftgate.runs.ledger.postgres.SILENCE_SECONDS", 1)
    location, records = database.new_database(), violations()
    recorder = await start_recorder(location)
    await recorder.settle()
    with frozen(location):
        await add(recorder, records)
        assert recorder.run.tripped
    await until(lambda: not (recorder.unsaved or recorder.problem))
    assert list(recorder.ledger.records(recorder.run.id)) == records


async def test_a_backup_from_before_the_run_does_not_reset_its_breaker(start_recorder, location):
    recorder = await start_recorder(location)
    await add(recorder, violations())
    lost = recorder.run.id
    with recorder.ledger.database.writing() as db:
        db.exec_driver_sql("UPDATE runs SET size = size")  # takes the lock that a writer would
        db.exec_driver_sql("DELETE FROM audits")
        db.exec_driver_sql("DELETE FROM runs")
    await until(lambda: recorder.run.id not in (None, lost) and recorder.run.loaded)
    await add(recorder, [audit()])
    assert recorder.run.tripped
    assert recorder.ledger.run(recorder.run.id).tripped


async def test_a_build_that_answers_while_the_run_opens_does_not_inherit_a_trip(start_recorder, location):
    await add(await start_recorder(location), violations())
    with closing(Ledger(location)) as ledger:
        run = Run(replace(BINDING, candidate=None), POLICY, resume=True)
        opening = asyncio.create_task(run.sync(ledger, []))
        await asyncio.sleep(0)
        run.binding = NEW_BUILD
        await opening
        assert (run.binding, run.tripped, ledger.run(run.id).tripped) == (NEW_BUILD, False, None)


async def test_following_a_new_run_does_not_inherit_another_builds_trip(start_recorder, location):
    with closing(Ledger(location)) as ledger:
        shared = ledger.open_run(NEW_BUILD, POLICY, resume=True)
        recorder = await start_recorder(location, NEW_BUILD)
        other, _ = ledger.append(replace(ledger.open_run(BINDING, POLICY, False), tripped=1.0), violations())
        with ledger.database.writing() as db:
            db.exec_driver_sql(f"UPDATE runs SET successor = '{other.id}' WHERE id = '{shared.id}'")
    await until(lambda: recorder.run.id not in (None, shared.id, other.id) and recorder.run.synced_at)
    assert not recorder.run.tripped


@pytest.mark.parametrize(
    "location",
    [
        "postgresql://me:p@secret@127.0.0.1/db",
        "postgresql://me:p@secret/x@127.0.0.1/db",
        "postgresql://127.0.0.1:5432/db?password=p@secret",
        "host=127.0.0.1 password=secret",
    ],
)
def test_a_location_whose_name_would_show_the_password_is_refused(location):
    with pytest.raises(ConfigError) as refusal:
        Ledger(location)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("password", ["p%40secret", "p/secret=", "p#?secret"])
def test_other_passwords_are_left_out_of_the_name(password):
    assert Ledger(f"postgresql://me:{password}@127.0.0.1/db").name == "postgresql://127.0.0.1/db"


async def test_a_record_filed_twice_is_not_folded_in_place_of_another_proxys(location):
    with closing(Ledger(location)) as ledger:
        run, twice = Run(BINDING, POLICY, resume=True), audit()
        await run.sync(ledger, [twice])
        ledger.append(run.stored, [audit(0.9)])
        await run.sync(ledger, [twice])
    assert (run.tally.outcomes["clean"], run.tally.outcomes["violation"]) == (1, 1)
