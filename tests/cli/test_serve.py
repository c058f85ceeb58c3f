"""The commands, as processes."""

import logging
import os
import signal
import subprocess

import pytest
from click.testing import CliRunner

from driftgate.cli import logs, main
from tests.support.process import DRIFTGATE, fetch, lab, serve
from tests.support.servers import CHAT, chat

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair():
    with lab("--fault", "weight-bits=4") as candidate, lab() as reference:
        yield candidate + "/v1", reference


def test_a_violation_is_logged_stored_and_still_there_after_a_kill(tmp_path, pair):
    with serve(tmp_path, *pair) as proxy:
        assert fetch(proxy.url + CHAT, chat("a private matter"))[0] == 200
        (record,) = proxy.records(1)
        proxy.process.kill()
    with serve(tmp_path, *pair) as proxy:
        assert proxy.records(1) == [record]
        fetch(proxy.url + CHAT, chat("a private matter"))
        proxy.process.send_signal(signal.SIGTERM)
        assert proxy.process.wait(60) == 0
    (event,) = proxy.events("audit")
    assert (event["outcome"], event["level"], event["check"]) == ("violation", "warning", "kl")
    assert event["message"].startswith(
        f"kl: mean KL is {event['value']:.4g}, over the limit of {event['limit']:.4g}"
    )
    assert "private" not in proxy.log.read_text()


def test_mistakes_exit_2_with_one_clear_line(tmp_path, pair):
    taken = pair[1].removeprefix("http://")
    for flags, message in (
        (["--policy", "nonesuch"], "nonesuch: no such policy"),
        (["--ledger", "missing/folder.db"], "the ledger cannot be opened"),
        (["--listen", taken], f"--listen: cannot listen on {taken}: Address already in use"),
    ):
        command = [*DRIFTGATE, "serve", "--candidate", pair[0], "--reference", pair[1], *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_a_missing_flag_exits_2():
    result = CliRunner().invoke(main, ["serve"])
    assert (result.exit_code, result.output) == (
        2,
        "Error: --candidate is required\n--reference is required\n",
    )


def test_a_log_that_nobody_reads_drops_lines_and_blocks_nothing(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING_LINES", 10)
    reading, writing = os.pipe()
    sink = logs.LineSink(writing)
    for _ in range(100):
        sink.emit(logging.makeLogRecord({"msg": "x" * 100_000}))
    assert sink.dropped >= 89
    os.close(reading)
    sink.stop()
    os.close(writing)


def test_the_demo_tells_the_builds_apart(tmp_path):
    done = subprocess.run(
        [*DRIFTGATE, "demo", "--model", "tiny"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    honest, faulty = done.stdout.split("Faulty build")
    assert ("8 clean" in honest, "502" in honest, "502 policy_violation" in faulty) == (True, False, True)
    assert list(tmp_path.iterdir()) == []
