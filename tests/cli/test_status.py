"""Exit status 1 is a verdict, so nothing else ends with it."""

import asyncio
import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from driftgate.cli import main
from tests.runs.report.pages import clean, store
from tests.support.process import DRIFTGATE

PROMPT = "a user's own words"


def ending_in(monkeypatch, error, name="export"):
    def command(**_):
        raise error

    monkeypatch.setattr(main.commands[name], "callback", command)
    monkeypatch.setattr(main.commands[name], "params", [])
    return CliRunner().invoke(main, [name])


@pytest.mark.parametrize("name", main.commands)
def test_a_crash_exits_with_70_and_shows_where_but_no_text(monkeypatch, name):
    done = ending_in(monkeypatch, KeyError(PROMPT), name)
    assert (done.exit_code, PROMPT in done.output) == (70, False)
    assert "in command\n    raise error\nKeyError\n" in done.stderr


def test_the_causes_of_a_crash_are_shown_without_their_text(monkeypatch):
    inner = ValueError(PROMPT)
    inner.__cause__ = ZeroDivisionError(PROMPT)
    done = ending_in(monkeypatch, ExceptionGroup(PROMPT, [inner]))
    assert (done.exit_code, PROMPT in done.output) == (70, False)
    assert {"ZeroDivisionError", "ValueError", "ExceptionGroup"} <= set(done.stderr.splitlines())


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyboardInterrupt(), 130),
        (click.Abort(), 130),
        (EOFError(), 70),
        (asyncio.CancelledError(), 70),
        (MemoryError(), 70),
        (click.UsageError("no"), 2),
        (SystemExit(1), 1),
        (SystemExit(3), 3),
    ],
    ids=repr,
)
def test_each_ending_has_its_status(monkeypatch, error, status):
    done = ending_in(monkeypatch, error)
    assert (done.exit_code, "Traceback" in done.stderr) == (status, status == 70)


def run_into(output, folder, *arguments):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    return subprocess.run(
        [*DRIFTGATE, *arguments],
        cwd=folder,
        env=environment,
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("writer", ["click", "rich", "python"])
@pytest.mark.slow
def test_a_closed_output_exits_quietly_with_141(tmp_path, writer):
    records = clean(1)
    store(str(tmp_path / "driftgate.db"), records)
    arguments = {"click": ["--help"], "rich": ["explain", records[0].id], "python": ["export"]}[writer]
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as output:
        done = run_into(output, tmp_path, *arguments)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_an_export_to_a_full_disk_says_so(tmp_path):
    store(str(tmp_path / "driftgate.db"), clean(1))
    with open("/dev/full", "wb") as output:  # noqa: PTH123
        done = run_into(output, tmp_path, "export")
    assert done.returncode == 2
    assert done.stderr == "Error: the export cannot be written: No space left on device\n"
