"""Each process of a run allows for the audits that the others have open."""

import time
from contextlib import closing

import pytest

from driftgate.core.evidence import Binding
from driftgate.core.verdict import Situation, statement
from driftgate.runs.ledger import Ledger, history
from driftgate.runs.ledger.open_audits import OpenAudits
from driftgate.runs.run import Run
from tests.support.verdicts import DEFAULT, codes, many

BINDING = Binding("serve", "", DEFAULT.hash, "http://c", "http://r", "vllm 1", "vllm 0")


@pytest.fixture
async def fleet(location):
    """A ledger, a process that has had 100 audits open for a minute and filed nothing, and another one."""
    with closing(Ledger(location)) as ledger:
        slow, quick = Run(BINDING, DEFAULT, resume=True), Run(BINDING, DEFAULT, resume=True)
        await slow.sync(ledger, [], "slow")
        slow.open_audits.update((str(at), time.time() - 60) for at in range(100))
        slow._stored_open_at -= 2
        await slow.sync(ledger, [], "slow")
        yield ledger, slow, quick


def stated(ledger, run):
    live, stored = (
        statement(each.tally, Situation(time.time())) for each in (run, history.load(ledger, run.id, DEFAULT))
    )
    assert codes(live) == codes(stored)
    return codes(live)


@pytest.mark.parametrize("ending", ["its audits end", "it dies"])
async def test_one_processs_quick_audits_do_not_outrun_anothers_slow_ones(fleet, monkeypatch, ending):
    ledger, slow, quick = fleet
    await quick.sync(ledger, many(300, time=time.time()), "quick")
    assert stated(ledger, quick) == ("undecided", ["in_flight"])
    if ending == "it dies":
        monkeypatch.setattr("driftgate.runs.ledger.open_audits.SILENCE_SECONDS", 0)
    else:
        slow.open_audits.clear()
        await slow.sync(ledger, many(100, time=time.time() - 60), "slow")
    await quick.sync(ledger, many(ending == "it dies", time=time.time()), "quick")
    assert stated(ledger, quick)[0] == "pass"


async def test_quick_violations_convict_only_if_they_would_with_the_slow_audits_clean(fleet):
    ledger, _, quick = fleet
    await quick.sync(ledger, many(4, "violation", time=time.time()), "quick")
    assert stated(ledger, quick)[0] == "undecided"
    await quick.sync(ledger, many(10, "violation", time=time.time()), "quick")
    assert stated(ledger, quick)[0] == "fail"


@pytest.mark.parametrize("total", [1, 7, 8, 9, 100])
def test_the_summary_of_open_audits_never_counts_too_few(total):
    summary = OpenAudits.of("", range(total))
    assert all(at <= summary.before(at) <= at + total // 8 for at in range(total + 1))
