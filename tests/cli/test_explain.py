import asyncio
import json
import shlex
import subprocess

import pytest

from tests.support.calls import hermes, reciting
from tests.support.process import DRIFTGATE, fetch, lab, serve
from tests.support.servers import CHAT, chat

pytestmark = pytest.mark.slow


def explain(folder, *arguments):
    return subprocess.run([*DRIFTGATE, "explain", *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("fault", "conclusion"), [("stale-blocks", "vanished"), ("weight-bits=4", "remains")]
)
def test_it_shows_the_tokens_a_working_reproduction_and_whether_a_cold_cache_cures_it(
    tmp_path, fault, conclusion
):
    with lab("--fault", fault) as candidate, lab() as reference:
        with serve(tmp_path, candidate, reference, "--keep-content", "violations") as proxy:
            for number in range(3):
                fetch(proxy.url + CHAT, chat(f"Question {number}", max_tokens=16))
            record = [each for each in proxy.records(3) if each.findings][-1]
        shown = explain(tmp_path, record.id[:8], "--reprobe").stdout
        commands = [shlex.split(line) for line in shown.splitlines() if line.startswith("curl ")]
        assert [command[2] for command in commands] == [
            url + "/v1/completions" for url in (candidate, reference)
        ]
        assert [fetch(command[2], json.loads(command[-1]))[0] for command in commands] == [200, 200]
    for words in (
        record.findings[0].message,
        "furthest apart",
        "Logprobs at position",
        f"The difference {conclusion}",
    ):
        assert words in " ".join(shown.split())
    assert "curl " in explain(tmp_path, record.id).stdout, "with both servers gone"
    missing = explain(tmp_path, "zz")
    assert (missing.returncode, "has no audit whose id starts" in missing.stderr) == (2, True)


async def test_a_changed_call_is_shown_beside_what_was_written_and_expected(start_lab, start_proxy, tmp_path):
    proxy = await start_proxy(
        await start_lab(alter_numbers=True), await start_lab(), keep_content="violations"
    )
    written = hermes([("pay", {"to": "<b>\n", "amount": 8422})])
    record = await proxy.audit(reciting(written))
    ledger, page = ("--ledger", proxy.settings.ledger), tmp_path / "report.html"
    shown = (await asyncio.to_thread(explain, tmp_path, record.id, *ledger)).stdout
    assert "the tool-call parser changed the arguments of call 1" in shown
    assert written.splitlines()[1] in shown
    assert [line[-8:] for line in shown.splitlines() if "«" in line and "pay" in line] == [
        " 842«2»}",
        " 842«3»}",
    ]
    await asyncio.to_thread(subprocess.run, [*DRIFTGATE, "report", *ledger, "--output", page])
    assert all(each in page.read_text() for each in ("842<mark>2</mark>}", "842<mark>3</mark>}", "&lt;b&gt;"))
