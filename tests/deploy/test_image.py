"""The Dockerfile's own commands, run in a folder in place of a container."""

import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.deploy.support import DOCKER, ROOT, free_ports, output, running
from tests.support.process import eventually, fetch, lab
from tests.support.servers import CHAT, chat

LINES = (DOCKER / "Dockerfile").read_text().replace("\\\n", "").splitlines()
STEPS = [tuple(line.split(" ", 1)) for line in LINES if line and not line.startswith("#")]
LAST_STAGE = max(at for at, (word, _) in enumerate(STEPS) if word == "FROM")
IMAGE = dict(STEPS[LAST_STAGE:])


def test_the_image_runs_as_a_numbered_user_that_it_creates():
    """Kubernetes can check `runAsNonRoot` only against a number."""
    assert int(IMAGE["USER"]) > 0
    assert f"--uid {IMAGE['USER']} --create-home --home-dir {IMAGE['WORKDIR']} " in IMAGE["RUN"]


def test_the_build_context_holds_what_is_copied_and_no_more():
    copied = {name for word, rest in STEPS[:LAST_STAGE] if word == "COPY" for name in rest.split()[:-1]}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert not [name for name in copied for rule in rules[1:] if fnmatch(name, rule)]


@pytest.mark.install
def test_the_images_commands_install_start_and_check_a_proxy(tmp_path):
    def inside(text):
        return re.sub(r"/(source|opt/driftgate)\b", rf"{tmp_path}\g<0>", text)

    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for word, rest in STEPS[1:LAST_STAGE]:
        if word == "RUN":
            output("sh", "-c", inside(rest), env=variables, cwd=tmp_path)
            continue
        assert word == "COPY"
        *sources, target = rest.split()
        target = Path(inside(target))
        assert target.is_relative_to(tmp_path)
        target.mkdir(parents=True, exist_ok=True)
        for source in (ROOT / name for name in sources):
            if source.is_dir():
                left_out = shutil.ignore_patterns("__pycache__", "*.egg-info")
                shutil.copytree(source, target, dirs_exist_ok=True, ignore=left_out)
            else:
                shutil.copy(source, target)
    shutil.rmtree(tmp_path / "source")

    variables = dict(pair.split("=") for pair in inside(IMAGE["ENV"]).replace("$PATH", os.defpath).split())
    output("python", "-c", "import psycopg", env=variables)
    traffic, admin = (f"127.0.0.1:{port}" for port in free_ports(2))
    variables |= {"DRIFTGATE_LISTEN": traffic, "DRIFTGATE_ADMIN": admin, "DRIFTGATE_SAMPLE_RATE": "1"}
    check = json.loads(inside(IMAGE["HEALTHCHECK"].partition("CMD ")[2]))

    def health():
        """With the address that the manifests give it."""
        as_deployed = variables | {"DRIFTGATE_ADMIN": admin.replace("127.0.0.1", "0.0.0.0")}
        return subprocess.run(check, env=as_deployed, capture_output=True).returncode

    assert health() == 1
    with lab(command=[inside("/opt/driftgate/bin/driftgate")]) as server:
        variables |= {"DRIFTGATE_CANDIDATE": server, "DRIFTGATE_REFERENCE": server}
        command = json.loads(IMAGE["ENTRYPOINT"]) + json.loads(IMAGE["CMD"])
        with running(command, variables, cwd=tmp_path) as process:
            eventually(lambda: health() == 0)
            assert fetch(f"http://{traffic}{CHAT}", chat())[0] == 200
            eventually(lambda: fetch(f"http://{admin}/verdict")[1]["audits"]["clean"] == 1)
        assert process.returncode == 0
