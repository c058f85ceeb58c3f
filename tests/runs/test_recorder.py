"""When a live proxy's records are written to the ledger."""

import asyncio

import pytest

from driftgate.audit.pipeline import Pipeline
from driftgate.runs import recorder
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
