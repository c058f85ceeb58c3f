"""`report` and `export`, on each kind of ledger."""

import json
from contextlib import closing

from click.testing import CliRunner

from driftgate.cli import main
from driftgate.runs.ledger import Ledger
from tests.runs.report.pages import audit, clean, content, run_report, store
from tests.support.postgres import PASSWORD


def export(location, *flags):
    done = CliRunner().invoke(main, ["export", "--ledger", location, *flags])
    assert done.exit_code == 0, done.output
    return done.stdout


def test_the_report_and_the_export_show_content_only_as_asked(location, tmp_path):
    run, page = (
        store(location, [audit(0.02, content=content(token="kraken")) for _ in range(5)]),
        tmp_path / "r",
    )
    assert f"run {run}, verdict fail" in run_report(location, output=page).output
    assert ("kraken" in page.read_text(), PASSWORD in page.read_text()) == (True, False)
    assert ("kraken" in export(location), "kraken" in export(location, "--with-content")) == (False, True)


def test_the_export_begins_with_the_oldest_run_even_if_that_was_used_last(location):
    old, new = store(location, clean(1)), store(location, clean(1))
    with closing(Ledger(location)) as ledger:
        ledger.append(ledger.run(old), clean(1))
    lines = map(json.loads, export(location).splitlines())
    assert [(line["run"]["id"], line["position"]) for line in lines] == [(old, 1), (old, 2), (new, 1)]
