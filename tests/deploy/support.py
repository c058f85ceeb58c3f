"""Reading the shipped deployment files, and moving what they start to loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import yaml

from tests.real.process import installed, run
from tests.support.process import eventually
from tests.support.servers import COMPLETIONS, completion, events

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
KUBERNETES = DOCKER / "kubernetes"
MONITORING = DOCKER / "monitoring"

WIDE_POLICY = "[verdict]\nbudget = 0.5\n"
"""Passes in about ten audits."""


def tool(name):
    return installed("deploy-linters-1", _install_linters) / "bin" / name


def cluster_tool(name):
    """helm, kubectl, kube-apiserver or etcd."""
    packages = "kubernetes-helm=4", "kubernetes-client=1.34", "kubernetes-server=1.34", "etcd=3"
    return installed("deploy-cluster-1", lambda prefix: _from_conda_forge(prefix, *packages)) / "bin" / name


def _from_conda_forge(prefix, *packages):
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    assert conda, f"{', '.join(packages)} come from conda-forge: put micromamba, mamba or conda on PATH."
    run(
        [
            conda,
            "create",
            "--yes",
            "--prefix",
            prefix,
            "--override-channels",
            "--channel",
            "conda-forge",
            *packages,
        ]
    )


def _install_linters(prefix):
    _from_conda_forge(prefix, "docker-compose=5", "kustomize=5")
    run([sys.executable, "-m", "venv", prefix / "venv"])
    run([prefix / "venv/bin/pip", "install", "kubernetes-validate==1.37.0"])
    (prefix / "bin/kubernetes-validate").symlink_to(prefix / "venv/bin/kubernetes-validate")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def rendered(target):
    path = KUBERNETES / target
    return output(tool("kustomize"), "build", path) if path.is_dir() else path.read_text()


def resource(target, kind, name):
    """`target` is a file or a Kustomize folder under docker/kubernetes."""
    found = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered(target))}
    return found[kind, name]


def compose(file, **variables):
    command = [tool("docker-compose"), "-f", DOCKER / file, "config", "--format", "json"]
    return json.loads(output(*command, env={"PATH": os.environ["PATH"], **variables}))["services"]


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def on_loopback(text, ports):
    """Replaces every HOST:PORT. One that `ports` lacks is an error, so no other host is ever asked."""
    return re.sub(r"[\w.-]+:\d{4}\b", lambda address: f"127.0.0.1:{ports[address[0]]}", text)


@contextmanager
def running(command, variables=None, **options):
    with subprocess.Popen(command, env=os.environ | (variables or {}), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def assert_finishes_its_stream_when_stopped(pod):
    body = json.dumps(completion(max_tokens=1000, ignore_eos=True, stream=True)).encode()
    request = urllib.request.Request(pod.url + COMPLETIONS, body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        pod.terminate()
        assert events(reply.read())[-1]["choices"][0]["finish_reason"] == "length"
    assert pod.wait(60) == 0


def wait_until_answered(url):
    def answers():
        try:
            urllib.request.urlopen(url, timeout=10).close()
        except OSError:
            return False
        return True

    eventually(answers, 60)


def dashboard():
    return json.loads((MONITORING / "grafana-dashboard.json").read_text())


def panel_queries():
    return [(panel["title"], each["expr"]) for panel in dashboard()["panels"] for each in panel["targets"]]


def alert_rules():
    groups = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]
