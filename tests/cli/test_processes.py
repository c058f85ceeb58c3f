"""`serve` as a tree of processes."""

import asyncio
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from driftgate.core.policy import load_policy
from driftgate.runs.ledger import Ledger
from driftgate.serve.processes import heartbeat
from tests.support.process import DRIFTGATE, eventually, fetch, lab, serve
from tests.support.servers import CHAT, COMPLETIONS, chat, completion, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faulty():
    with lab("--fault", "kv-bits=4") as url:
        yield url


def gone(pid):
    """A process shows as a zombie while its other threads still hold its sockets."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True
    return "zombie" in status and "Threads:\t1\n" in status


def changed(assignment):
    """The command, with another value for one of the service's limits."""
    start = "runpy.run_module('driftgate', run_name='__main__')"
    return (
        sys.executable,
        "-c",
        f"import runpy; from driftgate.serve.processes import startup, heartbeat; {assignment}; {start}",
    )


def children(proxy, name):
    pids = Path(f"/proc/{proxy.process.pid}/task/{proxy.process.pid}/children").read_text().split()
    return [int(pid) for pid in pids if Path(f"/proc/{pid}/comm").read_text().strip() == name]


def ask(proxy, number):
    return fetch(proxy.url + CHAT, chat(f"Question {number}", max_tokens=4))[0]


@contextmanager
def stopped(pid):
    def stop():
        os.kill(pid, signal.SIGSTOP)  # each time, since a drain sends SIGCONT
        return "(stopped)" in Path(f"/proc/{pid}/status").read_text()

    try:
        eventually(stop)
        yield
    finally:
        if not gone(pid):
            os.kill(pid, signal.SIGCONT)


@contextmanager
def without_auditor(proxy):
    """It is replaced once the block is left."""
    (auditor,) = children(proxy, "dg-audit")
    with stopped(proxy.process.pid):
        os.kill(auditor, signal.SIGKILL)
        eventually(lambda: gone(auditor))
        yield


def trip(proxy):
    """By way of block mode, set at run time."""
    urllib.request.urlopen(
        urllib.request.Request(proxy.admin + "/settings", b'{"mode": "block"}', method="PATCH")
    ).close()
    numbers = iter(range(1000))
    eventually(lambda: fetch(proxy.url + CHAT, chat(f"Question {next(numbers)}"))[0] == 503)


def stored(proxy):
    with closing(Ledger(str(proxy.folder / "driftgate.db"))) as ledger:
        return [(record.outcome, record.reason) for record in ledger.records(proxy.events("run")[0]["id"])]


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
        proxy.records(3)
        os.kill(*children(proxy, "dg-relay"), signal.SIGKILL)
        eventually(lambda: len(proxy.events("process restarted")) == 2)
        assert [each["hung"] for each in proxy.events("process restarted")] == [False, False]
        eventually(lambda: proxy.verdict()["relay"]["workers"])
        assert ask(proxy, "after") == 200
        outcomes = [record.outcome for record in proxy.records(4)]
    assert (outcomes[:2], outcomes[3:]) == (["clean", "error"], ["clean"])


@pytest.mark.parametrize(("hung", "sound"), [("dg-relay", "dg-audit"), ("dg-audit", "dg-relay")])
def test_a_child_that_hangs_is_replaced_and_no_other(tmp_path, honest, hung, sound):
    with serve(tmp_path, honest, honest, command=changed("heartbeat.HUNG_SECONDS = 6")) as proxy:
        before = children(proxy, sound)
        with stopped(*children(proxy, hung)):
            (event,) = eventually(lambda: proxy.events("process restarted"))
        eventually(lambda: proxy.verdict()["relay"]["workers"])
        assert (event["process"], event["hung"], ask(proxy, 1)) == (hung, True, 200)
        assert children(proxy, sound) == before


async def test_the_heartbeat_ends_with_the_work_though_the_loop_goes_on(monkeypatch):
    monkeypatch.setattr(heartbeat, "HUNG_SECONDS", 2)
    watched = heartbeat.Heartbeat()
    await watched.beat_during(asyncio.sleep(0))
    await until(watched.has_stopped)


def test_a_pause_of_every_process_is_no_hang(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(heartbeat, "time", clock)
    watched, seen = heartbeat.Heartbeat(), []
    for second in range(3600, 3600 + heartbeat.HUNG_SECONDS):
        clock.monotonic = lambda: second  # noqa: B023
        seen += [watched.has_stopped(), watched.has_stopped()]
    assert seen == [False] * (2 * heartbeat.HUNG_SECONDS - 2) + [True] * 2


def test_samples_that_no_auditor_saw_count_once_against_coverage(tmp_path, honest):
    with serve(tmp_path, honest, honest) as proxy:
        assert ask(proxy, 0) == 200
        proxy.records(1)
        with without_auditor(proxy):
            assert [ask(proxy, number) for number in (1, 2, 3)] == [200] * 3
        proxy.records(4)
        verdict = proxy.verdict()
        assert (verdict["coverage"], verdict["ledger"]["lost"], verdict["queue"]["bytes"]) == (0.25, 0, 0)
    assert stored(proxy) == [("clean", None)] + [("error", "internal")] * 3


def test_a_new_auditor_keeps_the_settings_the_policy_and_the_breaker(tmp_path, honest, faulty):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    with serve(tmp_path, faulty, honest, "--policy", str(policy)) as proxy:
        trip(proxy)
        run = proxy.verdict()["run"]["id"]
        policy.write_text("kl.action = 'off'")
        with without_auditor(proxy):
            pass
        eventually(lambda: proxy.verdict()["relay"]["workers"])
        assert (ask(proxy, 1), proxy.verdict()["run"]["id"]) == (503, run)


def test_a_new_auditor_that_cannot_reach_the_ledger_keeps_the_breaker(tmp_path, honest, faulty):
    with serve(tmp_path, faulty, honest, "--mode", "block") as proxy:
        trip(proxy)
        with closing(sqlite3.connect(tmp_path / "driftgate.db")) as db:
            with without_auditor(proxy):
                db.execute("PRAGMA locking_mode = EXCLUSIVE")
                db.execute("BEGIN EXCLUSIVE")
            eventually(lambda: proxy.verdict()["relay"]["workers"])
            stated = proxy.verdict()
            assert (ask(proxy, 1), stated["run"]["id"], stated["breaker"]["tripped"]) == (503, None, True)


def test_a_new_relay_keeps_the_breaker_while_the_auditor_is_stuck(tmp_path, honest, faulty):
    with serve(tmp_path, faulty, honest) as proxy:
        trip(proxy)
        with stopped(*children(proxy, "dg-audit")):
            os.kill(relay := children(proxy, "dg-relay")[0], signal.SIGKILL)
            eventually(lambda: gone(relay))
            assert ask(proxy, 1) == 503


def test_a_drain_brings_back_the_auditor_to_count_what_it_missed(tmp_path, honest):
    with serve(tmp_path, honest, honest, command=changed("startup._HAND_OVER_SECONDS = 50")) as proxy:
        with without_auditor(proxy):
            assert ask(proxy, 1) == 200
            proxy.process.terminate()
        proxy.process.wait(60)
    assert stored(proxy) == [("error", "internal")]


@pytest.mark.parametrize("name", ["dg-audit", "dg-relay"])
def test_a_stopped_child_takes_part_in_a_drain(tmp_path, honest, name):
    with serve(tmp_path, honest, honest, "--drain-audit-seconds", "25") as proxy:
        assert ask(proxy, 1) == 200
        with stopped(*children(proxy, name)):
            proxy.process.terminate()
            assert proxy.process.wait(60) == 0
    assert stored(proxy) == [("clean", None)]


@contextmanager
def draining(folder, reference):
    """With a sampled request open, whose candidate has stopped."""
    body, command = json.dumps(chat()).encode(), [*DRIFTGATE, "lab", "--listen", "127.0.0.1:0"]
    with ExitStack() as stack:
        candidate = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(candidate.kill)
        proxy = stack.enter_context(serve(folder, candidate.stdout.readline().split()[-1], reference))
        stack.enter_context(stopped(candidate.pid))
        client = stack.enter_context(socket.create_connection(("127.0.0.1", int(proxy.url.split(":")[2]))))
        client.sendall(b"POST %b HTTP/1.1\r\nHost: a\r\n" % CHAT.encode())
        client.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        eventually(lambda: proxy.verdict()["queue"]["bytes"])
        proxy.process.terminate()
        eventually(lambda: proxy.events("draining"))
        yield proxy


def test_a_second_signal_records_what_it_cuts_off_as_a_shutdown(tmp_path, honest):
    with draining(tmp_path, honest) as proxy:
        proxy.process.terminate()
        assert proxy.process.wait(20) == 0
    assert stored(proxy) == [("skipped", "shutdown")]


def test_a_third_signal_kills_a_child_that_hangs(tmp_path, honest):
    with draining(tmp_path, honest) as proxy, stopped(*children(proxy, "dg-relay")):
        proxy.process.send_signal(signal.SIGINT)
        proxy.process.send_signal(signal.SIGTERM)
        assert proxy.process.wait(20) == 128 + signal.SIGKILL


def test_a_sighup_waits_for_an_auditor_that_is_being_replaced(tmp_path, honest):
    with serve(tmp_path, honest, honest) as proxy:
        with without_auditor(proxy):
            proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: proxy.events("policy reloaded"), 20)


def opened_by_a_reader(fifo):
    with suppress(OSError):
        return os.fdopen(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb")


def test_a_sighup_outlives_an_auditor_that_dies_while_it_reloads(tmp_path, honest):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    with serve(tmp_path, honest, honest, "--policy", str(policy)) as proxy:
        policy.unlink()
        os.mkfifo(policy)
        proxy.process.send_signal(signal.SIGHUP)
        with eventually(lambda: opened_by_a_reader(policy)), without_auditor(proxy):
            policy.unlink()
            policy.write_text("kl.action = 'off'")
        eventually(lambda: proxy.events("policy reloaded"), 20)
        assert proxy.verdict()["run"]["policy_hash"] == load_policy(policy).hash


def test_a_new_auditor_does_not_repeat_a_reload(tmp_path, honest):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    with serve(tmp_path, honest, honest, "--policy", str(policy)) as proxy:
        policy.write_text("kl.action = 'off'")
        asked_for = load_policy(policy).hash
        proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: proxy.events("policy reloaded"))
        urllib.request.urlopen(proxy.admin + "/metrics").close()  # both wait for the relay's answer
        assert ask(proxy, 1) == 200
        proxy.records(1)
        policy.write_text("drift.action = 'off'")
        with without_auditor(proxy):
            pass
        eventually(lambda: proxy.verdict()["relay"]["workers"])
        assert ask(proxy, 2) == 200
        proxy.records(2)
        assert (proxy.verdict()["run"]["policy_hash"], len(proxy.events("policy reloaded"))) == (asked_for, 1)


def test_no_child_outlives_a_killed_supervisor(tmp_path, honest):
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


@pytest.mark.parametrize(
    "fault",
    [
        "startup.Relay.drain = lambda *_: {}['own'.upper()]",
        "import os; startup.Relay.drain = lambda *_: os._exit(1)",
        "from driftgate.serve.processes import supervisor as s;"
        "s.Supervisor._drain = lambda _: {}['own'.upper()]",
    ],
    ids=["child", "native library", "supervisor"],
)
def test_a_crash_ends_serve_with_70_and_no_process_left(tmp_path, honest, fault):
    with serve(tmp_path, honest, honest, command=changed(fault)) as proxy:
        pids = children(proxy, "dg-relay") + children(proxy, "dg-audit")
    log = proxy.log.read_text()
    assert (proxy.process.returncode, "OWN" in log, "\nKeyError\n" in log) == (70, False, "own" in fault)
    eventually(lambda: all(map(gone, pids)))
