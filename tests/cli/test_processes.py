"""`serve` as a tree of processes."""

import json
import os
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support.process import DRIFTGATE, eventually, fetch, lab, serve
from tests.support.servers import CHAT, COMPLETIONS, chat, completion


@pytest.fixture(scope="module")
def honest():
    with lab() as url:
        yield url


def children(proxy, name):
    pids = Path(f"/proc/{proxy.process.pid}/task/{proxy.process.pid}/children").read_text().split()
    return [int(pid) for pid in pids if Path(f"/proc/{pid}/comm").read_text().strip() == name]


def ask(proxy, number):
    return fetch(proxy.url + CHAT, chat(f"Question {number}", max_tokens=4))[0]


def test_workers_share_one_verdict_one_set_of_metrics_and_one_capture(tmp_path, honest):
    with serve(tmp_path, honest, honest, "--workers", "3", "--capture", "seen.jsonl") as proxy:
        eventually(lambda: proxy.verdict()["relay"]["workers"] == 3)
        for awake in (relays := children(proxy, "dg-relay")):
            asleep = [pid for pid in relays if pid != awake]
            for pid in asleep:
                os.kill(pid, signal.SIGSTOP)
            try:
                assert ask(proxy, awake) == 200
            finally:
                for pid in asleep:
                    os.kill(pid, signal.SIGCONT)
        assert [record.outcome for record in proxy.records(3)] == ["clean"] * 3
        with urllib.request.urlopen(proxy.admin + "/metrics") as reply:
            assert b'driftgate_requests_total{api="chat",status="2xx"} 3.0' in reply.read()
    assert len((tmp_path / "seen.jsonl").read_text().splitlines()) == 3
    assert proxy.process.returncode == 0


def test_traffic_outlives_the_auditor_and_each_process_is_replaced(tmp_path, honest):
    with serve(tmp_path, honest, honest) as proxy:
        assert ask(proxy, "before") == 200
        proxy.records(1)
        (auditor,) = children(proxy, "dg-audit")
        os.kill(auditor, signal.SIGSTOP)
        assert ask(proxy, "stuck") == 200
        os.kill(auditor, signal.SIGKILL)
        assert ask(proxy, "dead") == 200
        eventually(lambda: proxy.verdict()["ledger"]["lost"] >= 1)
        os.kill(*children(proxy, "dg-relay"), signal.SIGKILL)
        eventually(lambda: len(proxy.events("process restarted")) == 2)
        assert ask(proxy, "after") == 200
        assert {record.outcome for record in proxy.records(2)} == {"clean"}


def test_no_child_outlives_a_killed_supervisor(tmp_path, honest):
    def gone(pid):
        try:
            return "zombie" in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return True

    with serve(tmp_path, honest, honest) as proxy:
        pids = children(proxy, "dg-audit") + children(proxy, "dg-relay")
        proxy.process.kill()
    assert len(pids) == 2
    eventually(lambda: all(map(gone, pids)))


def test_sighup_reloads_the_policy(tmp_path, honest):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    with serve(tmp_path, honest, honest, "--policy", str(policy)) as proxy:
        for text, event in (("version = ", "policy not reloaded"), ("kl.action = 'off'", "policy reloaded")):
            policy.write_text(text)
            proxy.process.send_signal(signal.SIGHUP)
            eventually(lambda: proxy.events(event))  # noqa: B023
        assert ask(proxy, 1) == 200
        assert "kl" not in proxy.records(1)[0].choices[0].measures


def test_a_reply_of_over_a_mebibyte_is_edited_as_a_small_one_is(tmp_path, honest):
    body = completion(["The sea"] * 16, n=8, max_tokens=48, ignore_eos=True, temperature=1, seed=1)
    with serve(tmp_path, honest, honest) as proxy:
        asked = body | {"logprobs": 20}
        sampled, direct = (fetch(url + COMPLETIONS, asked)[1]["choices"] for url in (proxy.url, honest))
    assert len(json.dumps(direct)) > 1 << 20
    assert [(each["text"], each["token_ids"], len(each["logprobs"]["tokens"])) for each in sampled] == [
        (each["text"], None, 48) for each in direct
    ]


def test_a_ledger_that_can_never_work_stops_every_process(tmp_path, honest):
    (tmp_path / "driftgate.db").write_text("not a database\n" * 100)
    ports = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
    command = [*DRIFTGATE, "serve", "--candidate", honest, "--reference", honest, *ports]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, "Error: the ledger cannot be opened" in done.stderr) == (2, True)
