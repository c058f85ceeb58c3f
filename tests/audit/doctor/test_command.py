"""`driftgate doctor` as a process: its exit status and its two outputs."""

import asyncio
import json
import subprocess

import pytest

from tests.support.process import DRIFTGATE

pytestmark = pytest.mark.slow


async def doctor(candidate, reference, *flags):
    command = [*DRIFTGATE, "doctor", "--candidate", candidate, "--reference", reference, *flags]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)


async def test_an_honest_pair_exits_0_and_a_servers_words_stay_text(start_lab):
    hostile = await start_lab(version="[red]1\x1b[2J")
    done = await doctor(hostile.url, (await start_lab()).url + "/v1")
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert r"[red]1\x1b[2J" in done.stdout
    assert "--policy default" in done.stdout


async def test_broken_scoring_exits_1_with_one_json_object(start_lab):
    done = await doctor((await start_lab()).url, (await start_lab(scoring_offset_after=0)).url, "--json")
    assert (done.returncode, json.loads(done.stdout)["fit"]) == (1, False)


async def test_a_dead_server_exits_1(start_lab, dead):
    done = await doctor(dead.url, (await start_lab()).url)
    assert done.returncode == 1
    assert done.stdout.endswith("Unfit to audit with: the candidate.\n")


async def test_bad_usage_exits_2(dead):
    done = await doctor("nonsense", dead.url, "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--candidate" in done.stderr
