"""What an earlier release stored opens whole, and an upgrade neither starts a run nor resets a breaker.

The files are described in `data/README.md`. The tests use only commands and HTTP, as an operator would.
"""

import gzip
import io
import json
import sqlite3
from contextlib import closing, redirect_stdout
from pathlib import Path

import pytest

from driftgate.cli import main
from driftgate.core.policy import load_policy
from tests.support.servers import chat

RELEASED = Path(__file__).parent / "data" / "released" / "fdaff32"
CALIBRATED = str(RELEASED / "calibrated.toml")
LABS = {
    "tripped": {"weight_bits": 3},
    "failed": {"drop_spaces": True},
    "passed": {},
    "calibrated": {"dtype": "bfloat16"},
}
"""The candidate of each run of `serve`."""

each_ledger = pytest.mark.parametrize("dump", ["ledger.sql", "pruned.sql"])


def released(name):
    return gzip.decompress((RELEASED / f"{name}.gz").read_bytes()).decode()


def released_verdict(run, dump="ledger.sql"):
    verdicts = json.loads(released("verdicts.json"))
    return verdicts.get(f"{run}, pruned", verdicts[run]) if dump == "pruned.sql" else verdicts[run]


def restore(dump, folder, candidate=None, reference=None):
    """The ledger as a file. A run is bound to its servers' URLs, so those are replaced by the test's."""
    path = folder / "ledger.db"
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(released(dump))
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("UPDATE runs SET candidate_url = coalesce(?, candidate_url)", [candidate])
        db.execute(
            "UPDATE runs SET reference_url = coalesce(?, reference_url) WHERE command != 'compare'",
            [reference],
        )
    return str(path)


def unpack(name, folder):
    (folder / name).write_text(released(name))
    return str(folder / name)


def driftgate(*arguments, status=0):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as out, pytest.raises(SystemExit) as ended:
        main(arguments)
    assert ended.value.code == status
    out.seek(0)
    return out.read()


def old_part(now, then):
    """`now` without the keys that were added since `then`, at any depth."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: old_part(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(old_part, now, then))
    return now


def codes(verdict):
    return [reason["code"] for reason in verdict["reasons"]]


async def verdict_of(proxy):
    async with proxy.client.get(proxy.service.admin_url + "/verdict") as reply:
        return await reply.json()


@pytest.fixture
def upgrade(start_lab, start_proxy, tmp_path):
    """Starts today's proxy, in block mode, on the released ledger and the servers of one of its runs."""

    async def start(dump, run, **other_build):
        candidate, reference = await start_lab(**LABS[run] | other_build), await start_lab()
        ledger = restore(dump, tmp_path, candidate.url, reference.url)
        policy = CALIBRATED if run == "calibrated" else "default"
        proxy = await start_proxy(candidate, reference, ledger=ledger, run=run, policy=policy, mode="block")
        await proxy.auditor.recorder.settle()
        return proxy

    return start


@pytest.mark.parametrize(
    ("name", "digest"), json.loads((RELEASED / "policy-hashes.json").read_text()).items()
)
def test_a_policy_keeps_its_hash(name, digest):
    changes = {"divergence": {"max_kl": 0.01}} if name == "first-divergence" else None
    assert load_policy(CALIBRATED if name == "calibrated.toml" else name, changes).hash == digest


@each_ledger
@pytest.mark.parametrize("run", LABS)
async def test_serve_resumes_the_run_with_all_its_counts(upgrade, dump, run):
    then, now = released_verdict(run, dump), await verdict_of(await upgrade(dump, run))
    assert now["run"]["id"] == then["run"]["id"]
    assert now["ledger"]["problem"] is None
    for key in ("audits", "evidence", "slices", "unaudited"):
        assert old_part(now[key], then[key]) == then[key], key
    assert sum(now["audits"].values()) == sum(then["audits"].values())
    if run == "passed":  # unless its last audit has grown old
        assert codes(now) in (["within_budget"], ["stale"])
    else:
        lasting = [code for code in codes(now) if code != "stale"]
        assert (now["verdict"], lasting) == (then["verdict"], codes(then))


@each_ledger
@pytest.mark.parametrize("run", ["tripped", "failed"])
async def test_the_tripped_breaker_is_still_tripped(upgrade, dump, run):
    proxy = await upgrade(dump, run)
    response = await proxy.post(chat())
    assert (response.status, json.loads(response.data)["error"]["code"]) == (503, "breaker_tripped")
    assert (await verdict_of(proxy))["breaker"]["tripped"]


@each_ledger
async def test_another_build_does_not_inherit_the_released_pass(upgrade, dump):
    proxy = await upgrade(dump, "passed", version="0.33.0-lab")
    await proxy.audit(chat())
    now = await verdict_of(proxy)
    assert now["run"]["id"] != released_verdict("passed")["run"]["id"]
    assert (now["verdict"], now["audits"]["clean"]) == ("undecided", 1)


@each_ledger
async def test_the_passed_run_passes_after_one_fresh_audit(upgrade, dump):
    then, proxy = released_verdict("passed"), await upgrade(dump, "passed")
    assert (await proxy.post(chat())).status == 200
    await proxy.records(sum(then["audits"].values()) + 1)
    now = await verdict_of(proxy)
    assert (now["run"]["id"], now["verdict"]) == (then["run"]["id"], "pass")
    assert now["audits"]["clean"] == then["audits"]["clean"] + 1


def test_the_export_has_every_record_and_every_value_that_it_had(tmp_path):
    text = driftgate("export", "--ledger", restore("ledger.sql", tmp_path), "--with-content")
    now, then = ([*map(json.loads, each.splitlines())] for each in (text, released("export.jsonl")))
    assert len(now) == len(then) > 400
    assert ("sk-left-in-the-body" in released("export.jsonl"), "sk-left-in-the-body" in text) == (True, False)
    for new, old in zip(now, then, strict=True):
        for content in filter(None, (new["audit"]["content"], old["audit"]["content"])):
            content["request"] = json.loads(content["request"]) | {"api_key": None}
        assert old_part(new, old) == old


@each_ledger
@pytest.mark.parametrize("run", [*LABS, "replayed"])
def test_the_report_gives_the_released_verdict(tmp_path, dump, run):
    then, page = released_verdict(run, dump), tmp_path / "report.html"
    said = driftgate("report", "--ledger", restore(dump, tmp_path), "--run", run, "--output", str(page))
    verdicts = ("pass", "undecided") if run == "passed" else (then["verdict"],)
    assert any(f"run {then['run']['id']}, verdict {each}." in said for each in verdicts)
    assert then["run"]["id"] in page.read_text()


def test_a_kept_violation_is_explained_token_by_token(tmp_path, honest):
    audits = (json.loads(line)["audit"] for line in released("export.jsonl").splitlines())
    kept = next(audit for audit in audits if audit["content"])
    shown = driftgate("explain", kept["id"], "--ledger", restore("ledger.sql", tmp_path, honest, honest))
    assert f"Audit {kept['id']}: violation" in shown
    assert "Logprobs at position" in shown
    assert ("sk-left-in-the-body" in kept["content"]["request"], "sk-left" in shown) == (True, False)


def test_a_policy_is_calibrated_from_the_released_run(tmp_path):
    ledger, policy = restore("ledger.sql", tmp_path), tmp_path / "policy.toml"
    driftgate("calibrate", "--ledger", ledger, "--run", "passed", "--output", str(policy))
    assert load_policy(policy).noise.replies == released_verdict("passed")["evidence"]["replies"]


def test_the_capture_replays_under_the_calibrated_policy(tmp_path, honest):
    capture = unpack("capture.jsonl", tmp_path)
    flags = "--candidate", honest, "--reference", honest, "--ledger", str(tmp_path / "new.db"), "--json"
    now = json.loads(driftgate("replay", capture, "--policy", CALIBRATED, *flags, status=3))
    assert (now["input"]["requests"], now["input"]["unusable"], now["audits"]["clean"]) == (48, {}, 48)


def test_a_finished_replay_is_resumed_and_audits_nothing_twice(tmp_path, honest):
    capture, ledger = unpack("capture.jsonl", tmp_path), restore("ledger.sql", tmp_path, honest, honest)
    with closing(sqlite3.connect(ledger)) as db, db:
        db.execute("UPDATE runs SET inputs = replace(inputs, '/srv/driftgate', ?)", [str(tmp_path)])
    flags = "--candidate", honest, "--reference", honest, "--ledger", ledger, "--run", "replayed", "--json"
    now = json.loads(driftgate("replay", capture, "--resume", *flags, status=3))
    assert now["run"]["id"] == released_verdict("replayed")["run"]["id"]
    assert (now["input"]["resumed"], now["audits"]["clean"]) == (48, 48)


@pytest.mark.parametrize("resume", [False, True])
def test_the_recording_compares(tmp_path, honest, resume):
    then, recording = released_verdict("compared"), unpack("recording.jsonl", tmp_path)
    flags = ["--ledger", restore("ledger.sql", tmp_path, honest), "--run", "compared", "--json"]
    now = json.loads(driftgate("compare", recording, "--candidate", honest, *flags + ["--resume"] * resume))
    assert (now["verdict"], now["audits"]["clean"]) == ("pass", 6)
    assert now["recordings"][0]["digest"] == then["recordings"][0]["digest"]
    assert (now["run"]["id"] == then["run"]["id"]) == resume
