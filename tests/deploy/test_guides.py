"""The guide's shell commands. Those for docker or kubectl cannot run here, and are only parsed."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

from tests.deploy.support import ROOT, free_ports, on_loopback, output


def text(guide):
    return (ROOT / f"docs/{guide}.md").read_text()


def blocks(guide, language):
    return map(textwrap.dedent, re.findall(rf"```{language}\n(.*?)```", text(guide), re.DOTALL))


def script(guide, for_containers):
    return "".join(
        each for each in blocks(guide, "sh") if bool(re.search(r"docker |kubectl ", each)) == for_containers
    )


def wording(printed):
    """Without line breaks, padding or numbers, which vary with the terminal and the machine."""
    return " ".join(re.sub(r"-?\d[\d.]*(e-\d+)?", "N", printed).split())


@pytest.mark.parametrize("guide", ["sidecar", "canary", "reference/deployment"])
def test_the_container_commands_parse_and_name_real_files(guide):
    output("bash", "-n", input=script(guide, for_containers=True))
    paths = re.findall(r"\bdocker/[\w./-]*\w", text(guide))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.services
@pytest.mark.parametrize(
    "guide", ["first-audit", "one-server", "sidecar", "canary", "offline", "reading-a-failure"]
)
def test_the_other_commands_print_what_the_guide_says(guide, tmp_path):
    """The page runs as one script, on free ports.

    A line that ends in `# prints X` must print X. Each `text` block must be in the script's output, where a
    line of `...` stands for lines that the page leaves out.
    """
    addresses = [f"127.0.0.1:{port}" for port in (8000, 8001, 8400, 8401)]
    ports = dict(zip(addresses, free_ports(4), strict=True))
    commands = on_loopback(script(guide, for_containers=False), ports)
    expected = re.findall(r"# prints (.*)", commands)
    commands = re.sub(r"# prints .*", ">> printed", commands)
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "DRIFTGATE_LISTEN": on_loopback(addresses[2], ports),
        "DRIFTGATE_ADMIN": on_loopback(addresses[3], ports),
    }
    command = ["bash", "-e", "-c", commands + "wait"]
    (tmp_path / "printed").touch()
    with (
        (tmp_path / "stdout").open("w") as stdout,
        subprocess.Popen(
            command, cwd=tmp_path, env=variables, stdout=stdout, start_new_session=True
        ) as shell,
    ):
        try:
            assert shell.wait(300) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    quoted = [part for block in blocks(guide, "text") for part in block.split("...\n")]
    assert expected or quoted
    assert (tmp_path / "printed").read_text().splitlines() == expected
    for part in quoted:
        assert wording(part) in wording((tmp_path / "stdout").read_text())
