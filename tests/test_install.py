"""The package works once installed, away from the checkout and without its extras."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.process import fetch, lab, serve
from tests.support.servers import CHAT, chat

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_driftgate_serves_and_audits(tmp_path, source):
    """Both are built from the last commit."""
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", package, cwd=tmp_path)
        (package,) = tmp_path.glob("driftgate-*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    run(programs / "pip", "install", "-q", package, cwd=tmp_path)

    listing = "from driftgate.core.policy import shipped_policies; print(*shipped_policies())"
    shipped = run(programs / "python", "-c", listing, cwd=tmp_path).split()
    assert sorted(shipped) == sorted(path.stem for path in (ROOT / "policies").glob("*.toml"))
    command = [programs / "driftgate"]
    with (
        lab("--fault", "weight-bits=4", command=command) as candidate,
        lab(command=command) as reference,
        serve(tmp_path / "work", candidate, reference, "--policy", "near-tie", command=command) as proxy,
    ):
        assert fetch(proxy.url + CHAT, chat())[0] == 200
        assert [finding.check for finding in proxy.records(1)[0].findings] == ["agreement"]
