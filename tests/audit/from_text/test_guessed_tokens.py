"""Token ids that had to be guessed may clear a reply, and never convict it."""

from dataclasses import replace

import pytest

from tests.support.servers import chat


@pytest.mark.parametrize(
    ("faults", "guessed_from", "outcome", "flagged"),
    [
        ({}, 0, "clean", False),
        ({"weight_bits": 4}, 0, "skipped", True),
        ({"weight_bits": 4}, 16, "violation", False),
    ],
)
async def test_only_certain_tokens_convict(
    start_lab, start_proxy, monkeypatch, faults, guessed_from, outcome, flagged
):
    proxy = await start_proxy(await start_lab(**faults), await start_lab())
    engine = proxy.auditor.candidate.engine
    read = engine.read

    async def guessing(request, chunks):
        reply = await read(request, chunks)
        return replace(
            reply,
            choices=[replace(each, guessed_from=guessed_from, complete=False) for each in reply.choices],
        )

    monkeypatch.setattr(engine, "read", guessing)
    record = await proxy.audit(chat())
    assert (record.outcome, record.flagged) == (outcome, flagged)
    assert all(finding.position < guessed_from for finding in record.findings)
