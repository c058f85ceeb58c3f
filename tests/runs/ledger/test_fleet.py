"""Real processes on one ledger."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from driftgate.core.policy import load_policy
from driftgate.core.verdict import Situation, Tally, statement
from driftgate.runs.ledger import Ledger
from tests.support.postgres import PASSWORD
from tests.support.process import DRIFTGATE, eventually, fetch, lab, serve
from tests.support.servers import CHAT, chat

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faulty():
    with lab("--fault", "weight-bits=3") as url:
        yield url


@pytest.fixture
def start_fleet(tmp_path, honest):
    with ExitStack() as stack:

        def start(candidate, location, *flags):
            started = (
                serve(tmp_path / name, candidate, honest, "--ledger", location, *flags) for name in "abc"
            )
            return [stack.enter_context(each) for each in started]

        yield start


def ask(proxy, number):
    return fetch(proxy.url + CHAT, chat(f"Question {number}", max_tokens=6))[0]


def stored(location, run):
    with closing(Ledger(location)) as ledger:
        return list(ledger.records(run))


def assert_one_verdict(proxies, location, count):
    eventually(lambda: all(sum(each.verdict()["audits"].values()) == count for each in proxies), 180)
    eventually(lambda: not any(each.verdict()["ledger"]["problem"] for each in proxies))
    (run,) = {each.verdict()["run"]["id"] for each in proxies}
    records, tally = stored(location, run), Tally(load_policy("default"))
    for record in records:
        tally.add(record)
    expected = json.loads(json.dumps(statement(tally, Situation(time.time()))))
    for proxy in proxies:
        assert {name: value for name, value in proxy.verdict().items() if name in expected} == expected
    eventually(lambda: sum(len(proxy.events("audit")) for proxy in proxies) >= count)
    reported = [event["id"] for proxy in proxies for event in proxy.events("audit")]
    assert sorted(reported) == sorted(record.id for record in records)
    return expected["verdict"]


def test_three_proxies_reach_the_verdict_of_one_fold(start_fleet, honest, location):
    proxies = start_fleet(honest, location)
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda number: ask(proxies[number % 3], number), range(300))) == {200}
    assert assert_one_verdict(proxies, location, 300) == "pass"


def test_a_trip_and_a_reset_in_one_reach_the_others(start_fleet, faulty, location):
    first, *others = start_fleet(faulty, location, "--mode", "block")
    numbers = iter(range(100))
    eventually(lambda: ask(first, next(numbers)) == 503)
    tripped = time.monotonic()
    eventually(lambda: all(each.verdict()["breaker"]["tripped"] for each in others))
    eventually(lambda: all(ask(each, 0) == 503 for each in others))  # a relay hears of it after its auditor
    print(f"the trip reached the others in {time.monotonic() - tripped:.2f} s")
    old = first.verdict()["run"]["id"]
    assert fetch(others[0].admin + "/breaker/reset", {})[1]["reset"]

    def all_in_one_new_run():
        runs = {each.verdict()["run"]["id"] for each in (first, *others)}
        return len(runs) == 1 and not runs & {old, None}

    eventually(all_in_one_new_run)
    assert not first.verdict()["breaker"]["tripped"]


@pytest.mark.services
def test_restarting_the_database_under_load_fails_no_request_and_loses_no_record(
    start_fleet, honest, database
):
    location = database.new_database()
    proxies, going = start_fleet(honest, location), True

    def client(at):
        statuses = []
        while going:
            statuses.append(ask(proxies[at], f"{at}.{len(statuses)}"))
        return statuses

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, at) for at in range(3)]
        try:
            for _ in range(2):
                eventually(lambda: all(each.verdict()["ledger"]["unsaved"] == 0 for each in proxies))
                database.stop()
                try:
                    eventually(lambda: all(each.verdict()["ledger"]["unsaved"] > 3 for each in proxies))
                    assert {each.verdict()["reasons"][0]["code"] for each in proxies} == {"doubt"}
                finally:
                    database.start()
        finally:
            going = False
    statuses = [status for each in clients for status in each.result()]
    assert set(statuses) == {200}
    assert_one_verdict(proxies, location, len(statuses))
    assert not any(PASSWORD in each.log.read_text() for each in proxies)


def test_after_kill_9_the_verdict_and_every_reported_audit_are_there(tmp_path, faulty, honest, location):
    def ask_until_dead(proxy, at):
        for number in range(10_000):
            ask(proxy, f"{at}.{number}")

    with serve(tmp_path / "a", faulty, honest, "--ledger", location) as proxy, ThreadPoolExecutor(3) as pool:
        for at in range(3):
            pool.submit(ask_until_dead, proxy, at)
        try:
            eventually(lambda: len(proxy.events("audit")) >= 12)
            before = proxy.verdict()
        finally:
            proxy.process.kill()
    with serve(tmp_path / "b", faulty, honest, "--ledger", location) as again:
        eventually(lambda: again.verdict()["verdict"] == before["verdict"] == "fail")
        assert again.verdict()["run"]["id"] == before["run"]["id"]
        assert again.verdict()["audits"]["violation"] >= before["audits"]["violation"]
    kept = {record.id for record in stored(location, before["run"]["id"])}
    assert {event["id"] for event in proxy.events("audit")} <= kept


def test_shards_audit_each_request_once_and_none_passes_alone(tmp_path, honest, location):
    log, policy = tmp_path / "log.jsonl", tmp_path / "wide.toml"
    log.write_text("".join(json.dumps(chat(f"Question {n}", max_tokens=6)) + "\n" for n in range(60)))
    policy.write_text("verdict.budget = 0.5")

    def shard(number, *flags):
        servers = ["--candidate", honest, "--reference", honest, "--ledger", location, "--policy", policy]
        command = [*DRIFTGATE, "replay", log, *servers, "--run", "job", "--shard", f"{number}/3", "--json"]
        done = subprocess.run([*command, *flags], capture_output=True, check=False)
        return done.returncode, json.loads(done.stdout)

    status, alone = shard(0, "--shard-wait", "0")
    assert (status, alone["reasons"][0]["message"]) == (3, "Only 1 of the 3 shards have finished.")
    with ThreadPoolExecutor(3) as pool:
        ends = list(pool.map(shard, range(3)))
    assert [(status, sum(each["audits"].values())) for status, each in ends] == [(0, 60)] * 3
    exported = subprocess.check_output([*DRIFTGATE, "export", "--ledger", location, "--run", "job"])
    lines = [json.loads(line) for line in exported.splitlines()]
    assert [line["position"] for line in lines] == list(range(1, 61))
    assert {line["audit"]["source"] for line in lines} == {f"{log}:{n}" for n in range(1, 61)}
