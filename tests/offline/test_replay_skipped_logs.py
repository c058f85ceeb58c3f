"""A log with no request does not stop a replay of several, but one that could not be read bars a pass."""

import pytest

from driftgate.offline import commands
from driftgate.settings import ReplaySettings
from tests.support.offline import quietly, write_log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "expected"), [('{"input": "a"}', "pass"), ('{"prompt": "a', "undecided")]
)
async def test_a_pass_needs_every_skipped_log_to_be_understood(start_lab, tmp_path, content, expected):
    bodies = [{"prompt": f"Story {n}", "max_tokens": 4, "temperature": 0} for n in range(300)]
    (skipped := tmp_path / "skipped").write_text(content)
    settings = ReplaySettings(
        candidate=(await start_lab()).url,
        reference=(await start_lab()).url,
        ledger=str(tmp_path / "ledger.db"),
        reference_tokens_per_second=1e9,
    )
    verdict = await commands.replay(settings, [write_log(tmp_path / "log", bodies), skipped], quietly)
    assert (verdict["verdict"], verdict["audits"]["clean"]) == (expected, 300)
    assert ("skipped could not be read" in str(verdict["reasons"])) == (expected == "undecided")
