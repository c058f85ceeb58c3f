"""When a live proxy's records are written to the ledger."""

import asyncio
from contextlib import closing

import pytest

from driftgate.audit.pipeline import Pipeline
from driftgate.core.evidence import Binding, Record
from driftgate.core.policy import load_policy
from driftgate.runs import recorder
from driftgate.runs import run as run_module
from driftgate.runs.ledger import Ledger
from driftgate.runs.ledger.schema import checkpoints
from driftgate.runs.run import Run
from tests.runs.report.pages import audit


@pytest.fixture
def start_busy(start_lab, start_proxy, monkeypatch):
    """Starts an auditor that seems to have a queue, and gives a function that files a record with it."""

    async def start(poll_seconds):
        monkeypatch.setattr(recorder, "POLL_SECONDS", poll_seconds)
        monkeypatch.setattr(Pipeline, "waiting", 1)
        lab = await start_lab()
        auditor = (await start_proxy(lab, lab)).auditor
        await auditor.recorder.settle()

        def file(record):
            auditor.file(auditor.recorder.run, record, recorded := asyncio.Event())
            return recorded

        return file

    return start


async def test_under_load_a_clean_record_waits_for_the_next_write_and_a_violation_does_not(start_busy):
    file = await start_busy(poll_seconds=600)
    clean = file(audit(0))
    await asyncio.sleep(0.1)
    assert not clean.is_set()
    await asyncio.wait_for(file(audit(0.9)).wait(), 30)
    assert clean.is_set()


async def test_with_no_other_write_it_is_stored_at_the_next_poll(start_busy):
    file = await start_busy(poll_seconds=0.05)
    assert await asyncio.wait_for(file(audit(0)).wait(), 30)


async def test_checkpoints_go_on_after_the_ledger_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "CHECKPOINT_RECORDS", 5)
    run = Run(Binding("serve", "", "hash", "http://c", "http://r"), load_policy("default"), resume=True)
    for name, count in (("first", 20), ("second", 5)):
        with closing(Ledger(str(tmp_path / name))) as ledger:
            ledger.prepare()
            await run.sync(ledger, [Record("clean") for _ in range(count)])
            await run.checkpoint(ledger)
            with ledger.database.reading() as db:
                assert [row.position for row in db.execute(checkpoints.select())] == [count]
