import asyncio
import errno
import json
import math
import os
import re
import sqlite3
import time
from contextlib import closing
from datetime import date

import pytest

from driftgate.core.evidence import Record
from driftgate.core.policy import load_policy
from driftgate.offline import commands
from driftgate.offline.replay.driver import GIVE_UP_AFTER
from driftgate.runs.ledger import Ledger, history
from driftgate.settings import ReplaySettings
from tests.runs.report.pages import audit, clean, content, report, run_report, section, store
from tests.support.servers import chat

DAY = 86_400


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger.db"


def test_the_page_leads_with_the_verdict_and_asks_for_nothing_else(ledger):
    skipped = Record("skipped", "too_long", "the prompt has 9,000 tokens")
    store(ledger, [skipped, *(audit(0.02, content=content()) for _ in range(5))])
    page = report(ledger)
    order = "verdict evidence measures positions slices coverage reference worst run"
    assert re.findall(r'<section id="(\w+)"', page) == order.split()
    assert section(page, "verdict").startswith(
        "✕ Fail 5 of 5 audited replies are violations, most often in the kl"
    )
    assert "Fail at 3,700 Pass at 100" in section(page, "evidence")
    assert "All replies 5 of 5 100% ✕ failed" in section(page, "slices")
    assert "too_long the prompt has 9,000 tokens 1" in section(page, "coverage")
    assert "1 is reference prefers was -0.250 -1.500 1.250" in section(page, "worst")
    assert (re.findall(r'(?:src|href)="(.*?)"', page), "<script" in page) == (["data:,"], False)


def test_one_outlier_shows_beside_the_mean_and_the_calibrated_noise(ledger):
    noise = {"replies": 60, "mean_kl": {"mean": 0.0008, "median": 0.0007, "p99": 0.0013, "largest": 0.0014}}
    store(ledger, [*clean(199), audit(0.9, drift=3)], policy=load_policy("default", {"noise": noise}))
    page = report(ledger)
    assert "This run 0.0055 ≤0.0018 ≤0.0018 0.9 Noise 0.0008 0.0007 0.0013 0.0014" in section(
        page, "measures"
    )
    assert "2–3 0.07 6 200" in section(page, "positions")  # noqa: RUF001


@pytest.mark.parametrize("name", ["exact", "tokens-only", "near-tie", "fp32", "moe"])
def test_extreme_values_and_lifted_limits_can_be_drawn(ledger, name):
    store(ledger, [audit(0, drift=0), audit(1e30, drift=1e30)], policy=load_policy(name))
    charts = "".join(re.findall(r'<svg class="chart histogram".*?</svg>', report(ledger), re.DOTALL))
    across = [float(each) for each in re.findall(r' x1?="([^"]*)%"', charts)]
    assert 0 <= min(across) < max(across) <= 100


def test_a_run_that_passed_yesterday_says_so_and_that_it_is_no_fresh_pass(ledger):
    replay = store(ledger, clean(300, age=DAY), "replay")
    with closing(Ledger(str(ledger))) as opened:
        opened.finish_shard(replay, 0)
    store(ledger, clean(300, age=DAY), name="canary")
    assert re.match("✓ Pass .* as of its last audit", section(report(ledger, "--run", replay[:6]), "verdict"))
    page = report(ledger, "--run", "canary")
    assert re.match("✓ Passed That was as of .* A gate needs a fresh pass", section(page, "verdict"))
    assert "verdict pass" not in run_report(ledger).output


def test_an_empty_new_run_is_reported_and_names_the_one_before(ledger):
    old = store(ledger, clean(300))
    assert section(report(ledger), "verdict").startswith("✓ Pass Among")
    with closing(Ledger(str(ledger))) as opened:
        new = opened.start_successor(old, opened.run(old).binding, load_policy("default"), "second").id
    printed = run_report(ledger).output
    assert (f"run {new}, verdict undecided" in printed, f"give --run {old}" in printed) == (True, True)
    assert "The build changed" in section(report(ledger), "verdict")
    assert f"Run {new} has replaced this run" in section(report(ledger, "--run", old), "verdict")
    assert "A gate needs a fresh pass" in run_report(ledger, "--run", old).output


def test_the_latest_run_is_not_one_that_was_replaced_and_got_a_late_audit(ledger):
    old = store(ledger, clean(300))
    with closing(Ledger(str(ledger))) as opened:
        new = opened.start_successor(old, opened.run(old).binding, load_policy("default"), "second")
        opened.append(new, [audit(0.02) for _ in range(5)])
        opened.append(opened.run(old), clean(1))
    assert f"run {new.id}, verdict fail" in run_report(ledger).output


def test_a_waiver_for_the_candidates_version_is_still_active(ledger):
    waiver = {"check": "text", "build": "0.32.0", "reason": "Known.", "expires": date.max}
    policy = load_policy("default", {"waivers": [waiver]})
    store(ledger, [audit(waived=("text",)) for _ in range(300)], policy=policy)
    page = report(ledger)
    assert (section(page, "verdict")[:6], "(active)" in section(page, "run")) == ("✓ Pass", True)


def test_a_sharded_replay_passes_only_when_every_shard_has_finished(ledger):
    run = store(ledger, clean(300), "replay", inputs="log.jsonl None {} None in 2 shards")
    with closing(Ledger(str(ledger))) as opened:
        opened.finish_shard(run, 1)
        assert "Undecided Only 1 of the 2 shards" in section(report(ledger), "verdict")
        opened.finish_shard(run, 2)
    assert section(report(ledger), "verdict").startswith("✓ Pass")


async def test_an_interrupted_replay_is_no_pass_until_it_is_resumed(
    ledger, tmp_path, start_lab, write_policy
):
    log, url = tmp_path / "log.jsonl", (await start_lab()).url
    policy = write_policy("verdict.budget = 0.5")
    settings = ReplaySettings(candidate=url, reference=url, ledger=str(ledger), policy=policy, resume=True)

    async def replayed(requests, interrupt_at=None):
        def progress(now):
            if sum(now.counts.values()) >= (interrupt_at or math.inf):
                task.cancel()

        log.write_text("".join(json.dumps(chat(f"Story {n}", max_tokens=6)) + "\n" for n in range(requests)))
        task = asyncio.create_task(commands.replay(settings, [log], progress))
        await asyncio.wait([task])
        assert task.cancelled() == bool(interrupt_at)
        return section(await asyncio.to_thread(report, ledger), "verdict")

    assert "Undecided The replay has not finished" in await replayed(100, interrupt_at=40)
    assert (await replayed(100)).startswith("✓ Pass")
    assert "Undecided The replay has not finished" in await replayed(200, interrupt_at=110)


def test_a_replay_that_gave_up_is_no_pass(ledger):
    store(
        ledger, [*clean(900), *(Record("error", "reference_timeout") for _ in range(GIVE_UP_AFTER))], "replay"
    )
    assert "Undecided The replay gave up" in section(report(ledger), "verdict")


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [("compare", (), "--junit"), ("calibrate", (), "no verdict"), ("serve", ("--run", "other"), "no audits")],
)
def test_a_run_with_no_page_is_refused(ledger, command, flags, message):
    store(ledger, clean(300), command)
    done = run_report(ledger, *flags)
    assert (done.exit_code, message in done.output, ledger.with_name("report.html").exists()) == (
        2,
        True,
        False,
    )


def test_a_missing_ledger_and_outputs_that_must_not_be_replaced_are_refused(ledger, tmp_path):
    assert (run_report(ledger).exit_code, ledger.exists()) == (2, False)
    store(ledger, clean(1))
    os.mkfifo(tmp_path / "pipe")
    for output in (ledger, tmp_path, tmp_path / "pipe", tmp_path / "absent" / "report.html"):
        assert run_report(ledger, output=output).exit_code == 2


def test_a_full_disk_leaves_the_old_report_whole(ledger, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store(ledger, clean(1))
    old, before = report(ledger), set(tmp_path.iterdir())
    store(ledger, clean(2))
    monkeypatch.setattr(os, "fsync", full)
    done = run_report(ledger)
    assert (done.exit_code, "No space" in done.output) == (2, True)
    assert ((tmp_path / "report.html").read_text(), set(tmp_path.iterdir())) == (old, before)


def test_content_makes_the_file_private_and_can_be_left_out(ledger):
    store(ledger, [audit(0.02, content=content(token="kraken"))])
    assert "kraken" in report(ledger)
    assert ledger.with_name("report.html").stat().st_mode & 0o077 == 0
    assert re.findall("kraken|The sea", report(ledger, "--no-content")) == []


def test_huge_content_is_cut_around_the_worst_position(ledger):
    huge = content(request="x" * 500_000, token="y" * 100, length=2000)
    store(ledger, [audit(0.02, content=huge) for _ in range(12)])
    page = report(ledger)
    assert (page.count("<details id"), page.count("positions 0 to 127 of 2,000")) == (10, 10)
    assert len(page) < 600_000


def test_pruned_and_damaged_content_leaves_the_verdict_standing(ledger):
    old = [audit(0.02, content=content(), time=time.time() - DAY) for _ in range(5)]
    store(ledger, [*old, audit(0.03, content={"choices": 7})])
    with closing(Ledger(str(ledger))) as opened:
        assert sum(history.prune(opened, time.time() - DAY / 2)) == 5
    page = report(ledger)
    assert section(page, "verdict").startswith("✕ Fail 6 of 6")
    assert page.count("no longer holds its tokens") == 6


def test_records_under_the_checkpoint_are_not_read(ledger):
    run = store(ledger, [*clean(300), audit(0.02)], "replay")
    expected = report(ledger)
    with closing(Ledger(str(ledger))) as opened:
        history.save(opened, run, history.load(opened, run, load_policy("default")))
    with closing(sqlite3.connect(ledger)) as db, db:
        db.execute("UPDATE audits SET record = 'damaged' WHERE outcome = 'clean'")
    assert report(ledger) == expected
