"""The offline commands, as an operator runs them."""

import asyncio
import functools
import json
import signal
import subprocess
import tomllib
from xml.etree import ElementTree

import pytest
from aiohttp import web

from driftgate import api
from driftgate.core.policy import load_policy
from driftgate.offline.logs import Entry, LoggedRequest
from driftgate.offline.replay import driver
from tests.support.process import DRIFTGATE, eventually, fetch, lab, serve
from tests.support.servers import CHAT, chat, completion

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def labs():
    with lab() as reference, lab("--dtype", "bfloat16") as honest, lab("--fault", "weight-bits=8") as coarse:
        yield {"reference": reference, "honest": honest, "coarse": coarse}


@pytest.fixture
def run(tmp_path, labs):
    def run(*arguments, **options):
        words = [labs.get(word, word) for word in arguments]
        return subprocess.run([*DRIFTGATE, *words], cwd=tmp_path, capture_output=True, text=True, **options)

    return run


def requests(count, first=0, **fields):
    """A mix of chat and completions, streamed or not, greedy or sampled."""
    return [
        (completion if n % 5 == 4 else chat)(
            f"Topic {n}", stream=n % 2 == 1, temperature=n % 3 / 2, seed=n, **fields
        )
        for n in range(first, first + count)
    ]


def lines(bodies):
    return "".join(json.dumps(body) + "\n" for body in bodies)


def against(candidate):
    return "--candidate", candidate, "--reference", "reference"


def test_enough_clean_replies_pass_and_standard_output_is_the_verdict_alone(run):
    done = run("replay", "-", *against("honest"), "--json", input=lines(requests(300, max_tokens=3)))
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["verdict"], sum(verdict["audits"].values())) == (0, "pass", 300)
    assert {"streamed", "unstreamed", "greedy", "sampled"} <= verdict["slices"].keys()


def test_a_failure_exits_1_with_a_table_and_the_lines_to_look_at(run, tmp_path):
    (tmp_path / "log.jsonl").write_text(lines(requests(6)) + '{"messages": [{"role"')
    done = run("replay", "log.jsonl", *against("honest"), "--policy", "exact")
    assert done.returncode == 1
    for expected in ("Mean drift", "log.jsonl:7: ", "Worst violations\n  log.jsonl:", "Verdict: fail"):
        assert expected in done.stdout


def test_repeats_are_undecided_and_each_replay_is_a_new_run(run, tmp_path):
    nameless = {key: value for key, value in chat(max_tokens=2).items() if key != "model"}
    (tmp_path / "log.jsonl").write_text(lines([nameless] * 40))
    for _ in range(2):
        done = run("replay", "log.jsonl", *against("honest"), "--json")
        verdict = json.loads(done.stdout)
        assert (done.returncode, verdict["audits"]["clean"], verdict["evidence"]["replies"]) == (3, 40, 1)


def test_a_dead_reference_is_undecided_and_the_replay_gives_up(run, dead):
    arguments = "replay", "-", "--candidate", "honest", "--reference", dead.url, "--json"
    done = run(*arguments, input=lines(requests(1000, max_tokens=1)))
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["unaudited"].keys()) == (3, {"reference_unreachable"})
    assert verdict["input"]["stopped"].startswith("100 audits in a row could not finish")
    assert verdict["audits"]["error"] < 200


@pytest.mark.parametrize(("content", "message"), [(None, "log.jsonl"), ("\n", "holds no usable request")])
def test_a_useless_log_exits_2_before_anything_is_sent_or_stored(run, tmp_path, content, message):
    if content:
        (tmp_path / "log.jsonl").write_text(content)
    done = run("replay", "log.jsonl", *against("honest"), "--json")
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)
    assert not (tmp_path / "driftgate.db").exists()


def test_a_calibrated_policy_fails_what_the_default_lets_through_and_not_the_control(run, tmp_path):
    calibrate = "calibrate", "-", "--control", "honest", "--reference", "reference", "--output", "fit.toml"
    done = run(*calibrate, input=lines(requests(50)))
    assert (done.returncode, "Warning" in done.stderr) == (0, False)
    text = (tmp_path / "fit.toml").read_text()
    assert all(
        words in text for words in ("# Mean KL", "Sample size: 50 distinct replies", "False-alarm bound")
    )
    assert tomllib.loads(text)["reference"]["spot_check_rate"] == 0.02

    def status(candidate, policy):
        others = lines(requests(20, first=100))
        return run("replay", "-", *against(candidate), "--policy", policy, input=others).returncode

    assert [status("coarse", "default"), status("coarse", "fit.toml"), status("honest", "fit.toml")] == [
        3,
        1,
        3,
    ]
    again = run(*calibrate, input="")
    assert (again.returncode, "--force" in again.stderr, (tmp_path / "fit.toml").read_text()) == (
        2,
        True,
        text,
    )


def test_calibrate_reads_a_live_runs_ledger_once_it_is_large_enough(run, tmp_path, labs):
    with serve(tmp_path, labs["honest"], labs["reference"]) as proxy:
        for sent, expected in ((10, 2), (36, 0)):
            before = len(proxy.records(0))
            for number in range(before, sent):
                fetch(proxy.url + CHAT, chat(f"Topic {number}", max_tokens=16))
            proxy.records(sent)
            done = run("calibrate", "--output", "live.toml")
            assert (done.returncode, "too few replies" in done.stderr) == (expected, bool(expected))
    assert load_policy(tmp_path / "live.toml").kl.max_mean_kl < load_policy("default").kl.max_mean_kl


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_replay_resumes_to_the_counts_of_an_unbroken_one(run, tmp_path, labs, stop):
    (tmp_path / "log.jsonl").write_text(lines(requests(30, max_tokens=8) * 2 + [chat(model="nonesuch")]))
    arguments = ["replay", "log.jsonl", *against("coarse"), "--policy", "tokens-only", "--json"]
    with (tmp_path / "stderr").open("w") as stderr:
        words = [labs.get(word, word) for word in arguments]
        # A test run in the background inherits an ignored SIGINT.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen([*DRIFTGATE, *words], cwd=tmp_path, stderr=stderr, preexec_fn=heed)
    eventually(lambda: (tmp_path / "stderr").read_text().count('"audit"') >= 5)
    process.send_signal(stop)
    assert process.wait() in (-signal.SIGKILL, 130)
    resumed, unbroken = json.loads(run(*arguments, "--resume").stdout), json.loads(run(*arguments).stdout)
    assert 5 <= resumed["input"]["resumed"] < 61
    assert [resumed[key] for key in ("audits", "unaudited", "evidence")] == [
        unbroken[key] for key in ("audits", "unaudited", "evidence")
    ]
    assert sum(resumed["audits"].values()) == 61


def test_the_python_api_takes_a_limit_a_model_and_stops_when_decided(tmp_path, labs):
    log = tmp_path / "log.jsonl"
    log.write_text(lines(requests(200, model="gpt-4o")))
    pair = {
        "candidate": labs["honest"],
        "reference": labs["reference"],
        "ledger": tmp_path / "l.db",
        "model": "lab",
    }
    undecided = api.replay(log, limit=4, junit=tmp_path / "junit.xml", **pair)
    assert (bool(undecided), undecided.exit_status, undecided.audits["clean"]) == (False, 3, 4)
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//error").get("type") == "undecided"
    failed = api.replay([log], policy="exact", until_decided=True, **pair)
    assert (failed.verdict, failed.reasons[0].check) == ("fail", "drift")
    assert failed.audits["violation"] < 30
    with pytest.raises(api.ConfigError, match=r"limt: unknown key\. Did you mean limit"):
        api.replay(log, limt=4, **pair)
    with pytest.raises(api.ConfigError, match="--speed needs arrival times"):
        api.replay(log, speed=2, **pair)


def test_pacing_keeps_the_logged_gaps_over_the_speed():
    def entry(arrival):
        return Entry("log:1", LoggedRequest(1, "chat", {}, arrival, None), None)

    pacer = driver.Pacer(speed=4)
    steps = [(1000, 50), (1008, 50.5), (None, 52), (990, 52), (1040, 55)]
    assert [pacer.delay(entry(arrival), now) for arrival, now in steps] == [0, 1.5, 0, 0, 5]


def test_record_and_compare_end_in_the_same_verdict_object_and_statuses(run, tmp_path):
    (tmp_path / "log.jsonl").write_text(lines(requests(3, max_tokens=8)))
    for server in ("reference", "coarse"):
        assert run("record", "log.jsonl", "--server", server, "--output", f"{server}.rec").returncode == 0
    passed = run("compare", "reference.rec", "--candidate", "honest", "--json")
    assert (passed.returncode, json.loads(passed.stdout)["audits"]["clean"]) == (0, 3)
    failed = run("compare", "reference.rec", "coarse.rec")
    assert (failed.returncode, "abs_logprob_diff" in failed.stdout, "Verdict: fail" in failed.stdout) == (
        1,
        True,
        True,
    )
    assert not api.compare(tmp_path / "reference.rec", tmp_path / "coarse.rec", ledger=tmp_path / "l.db")
    assert run("compare", "reference.rec", "log.jsonl").returncode == 2


async def test_a_replay_that_gives_up_does_not_pass(start_lab, tmp_path, write_policy, monkeypatch):
    async def dying(request, handler):
        return (
            web.Response(status=500)
            if len(reference.calls("prompt_logprobs")) > 40
            else await handler(request)
        )

    monkeypatch.setattr(driver, "GIVE_UP_AFTER", 3)
    candidate, reference = await start_lab(), await start_lab()
    reference.tamper = dying
    (tmp_path / "log.jsonl").write_text(lines(requests(100, max_tokens=2)))
    options = {
        "policy": write_policy("[verdict]\nbudget = 0.5\nmin_coverage = 0.5"),
        "ledger": tmp_path / "l.db",
    }
    verdict = await asyncio.to_thread(
        api.replay, tmp_path / "log.jsonl", candidate=candidate.url, reference=reference.url, **options
    )
    assert (verdict.verdict, [reason.code for reason in verdict.reasons]) == ("undecided", ["doubt"])


@pytest.mark.parametrize(
    ("call", "fields"), [("anthropic_messages", {}), ("acompletion", {"model": "the-gateways-alias"})]
)
def test_a_log_does_not_pass_if_both_servers_lack_its_route_or_model(
    tmp_path, labs, write_policy, call, fields
):
    log, bodies = tmp_path / "log.jsonl", [chat(f"Question {n}", max_tokens=2) for n in range(40)]
    rows = [{"call_type": "acompletion", "proxy_server_request": each} for each in bodies[:20]]
    options = {"candidate": labs["honest"], "reference": labs["reference"], "ledger": tmp_path / "l.db"}
    options |= {"policy": write_policy("verdict.budget = 0.5")}
    log.write_text(lines(rows))
    assert api.replay(log, **options)
    log.write_text(
        lines(rows + [{"call_type": call, "proxy_server_request": each | fields} for each in bodies[20:]])
    )
    verdict = api.replay(log, **options)
    assert (verdict.verdict, verdict.json["unaudited"]) == ("undecided", {"refusal_unchecked": 20})


def test_a_resumed_pass_is_not_given_to_another_log(tmp_path, labs, write_policy):
    log = tmp_path / "log.jsonl"
    options = {"candidate": labs["honest"], "reference": labs["reference"], "ledger": tmp_path / "l.db"}
    options |= {"policy": write_policy("verdict.budget = 0.5"), "resume": True, "until_decided": True}
    log.write_text(lines(requests(20, max_tokens=2)))
    assert api.replay(log, **options)
    log.write_text(lines(requests(20, first=100, max_tokens=2)))
    assert api.replay(log, **options).reasons[0].code == "doubt"
