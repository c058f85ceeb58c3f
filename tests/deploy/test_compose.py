"""The Compose files as Compose reads them. The demo's services then run as processes, Prometheus included."""

import re
import shutil
import sys
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml

from driftgate.settings import ServeSettings, load_settings
from tests.deploy.support import (
    DOCKER,
    MONITORING,
    alert_rules,
    compose,
    free_ports,
    on_loopback,
    output,
    panel_queries,
    running,
    wait_until_answered,
)
from tests.support.process import DRIFTGATE, eventually, fetch
from tests.support.servers import COMPLETIONS, completion

pytestmark = pytest.mark.services

VLLM = {"MODEL": "org/model", "REFERENCE_IMAGE": "vllm:old", "CANDIDATE_IMAGE": "vllm:new"}


@pytest.mark.parametrize("file", ["compose.yaml", "compose.vllm.yaml"])
def test_a_compose_file_is_private_and_lets_the_proxy_drain(file, monkeypatch):
    services = compose(file, **VLLM)
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        mounts = [each["source"] for each in service.get("volumes", []) if each["type"] == "bind"]
        assert all((DOCKER / source).is_file() for source in mounts)
    proxy = services["driftgate"]
    for name, value in proxy["environment"].items():
        assert name.removeprefix("DRIFTGATE_").lower() in ServeSettings.model_fields
        monkeypatch.setenv(name, value)
    settings = load_settings(ServeSettings, {})
    assert [port["target"] for port in proxy["ports"]] == [settings.listen.port, settings.admin.port]
    minutes, seconds = map(int, re.fullmatch(r"(\d+)m(\d+)s", proxy["stop_grace_period"]).groups())
    assert 60 * minutes + seconds > settings.drain_seconds + settings.drain_audit_seconds
    assert proxy["depends_on"].keys() == {"candidate", "reference"}


def test_another_vllm_image_or_flag_is_another_run():
    changes = [{}, {"CANDIDATE_IMAGE": "vllm:newer"}, {"CANDIDATE_FLAGS": "--kv-cache-dtype fp8"}]
    stacks = [compose("compose.vllm.yaml", **VLLM | change) for change in changes]
    assert len({each["driftgate"]["environment"]["DRIFTGATE_RUN"] for each in stacks}) == 3
    assert stacks[2]["candidate"]["command"][-2:] == ["--kv-cache-dtype", "fp8"]


def test_promtool_passes_the_rules_and_each_has_a_test_that_fires_it():
    output("promtool", "check", "config", MONITORING / "prometheus.yml")
    output("promtool", "test", "rules", MONITORING / "alerts.test.yml")
    tests = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case["exp_alerts"]}
    assert fired == {rule["alert"] for rule in alert_rules()}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo with its faulty build, after traffic that Prometheus has watched."""
    folder = tmp_path_factory.mktemp("demo")
    services = compose("compose.yaml", LAB_FLAGS="--fault=weight-bits=4")
    names = ["candidate:8000", "reference:8000", "0.0.0.0:8400", "0.0.0.0:8401", "prometheus"]
    ports = dict(zip(names, free_ports(5), strict=True))
    _, _, traffic, admin, prometheus = (f"http://127.0.0.1:{port}" for port in ports.values())
    ports["driftgate:8401"] = ports["0.0.0.0:8401"]

    def api(path, **parameters):
        status, reply = fetch(f"{prometheus}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, reply
        return reply["data"]

    def query(text):
        return [float(each["value"][1]) for each in api("query", query=text)["result"]]

    with ExitStack() as stack:
        for name in ("candidate", "reference"):
            own = dict.fromkeys(["0.0.0.0:8000", "127.0.0.1:8000"], ports[f"{name}:8000"])
            command = [on_loopback(word, own) for word in services[name]["command"]]
            stack.enter_context(running([*DRIFTGATE, *command]))
            health = on_loopback(services[name]["healthcheck"]["test"][-1], own)
            wait_until_answered(health)
            output(sys.executable, DOCKER / "healthcheck.py", health)
        variables = {key: on_loopback(v, ports) for key, v in services["driftgate"]["environment"].items()}
        stack.enter_context(running([*DRIFTGATE, "serve"], variables, cwd=folder))
        wait_until_answered(admin + "/readyz")

        config = on_loopback((MONITORING / "prometheus.yml").read_text(), ports)
        (folder / "prometheus.yml").write_text(config.replace(": 5s", ": 1s"))
        shutil.copy(MONITORING / "alerts.yml", folder)
        flags = ["--config.file=prometheus.yml", f"--storage.tsdb.path={folder / 'tsdb'}"]
        flags.append(f"--web.listen-address=127.0.0.1:{ports['prometheus']}")
        stack.enter_context(running(["prometheus", *flags], cwd=folder))
        wait_until_answered(prometheus + "/-/ready")
        eventually(lambda: query("up") == [1], 60)
        for number in range(10):
            assert fetch(traffic + COMPLETIONS, completion(f"Story {number}"))[0] == 200
        eventually(lambda: query("sum(driftgate_audits_total)") == [10])
        yield SimpleNamespace(admin=admin, api=api, query=query)


def test_prometheus_reads_what_the_verdict_says(demo):
    for outcome, count in fetch(demo.admin + "/verdict")[1]["audits"].items():
        assert demo.query(f'driftgate_audits_total{{outcome="{outcome}"}}') == [count]


def test_promtool_finds_nothing_wrong_with_the_metrics(demo):
    with urllib.request.urlopen(demo.admin + "/metrics") as reply:
        assert output("promtool", "check", "metrics", input=reply.read().decode()) == ""


def test_every_panel_has_data(demo):
    results = {}
    for title, query in panel_queries():
        filled = re.sub(r"\$(job|instance)", ".+", query).replace("$__rate_interval", "5m")
        results[title] = demo.query(filled)
        assert any(value >= 0 for value in results[title]), query  # which NaN is not
    assert results["Worst verdict"] == [2]
    assert results["Mean KL of a reply, in nats"][0] > 0.005


def test_every_rule_evaluates_and_only_the_verdicts_fires(demo):
    def states():
        rules = [rule for group in demo.api("rules")["groups"] for rule in group["rules"]]
        return {rule["name"]: (rule["health"], rule["state"]) for rule in rules}

    expected = {rule["alert"]: ("ok", "inactive") for rule in alert_rules()}
    expected["DriftgateVerdictFail"] = ("ok", "firing")
    eventually(lambda: states()["DriftgateVerdictFail"] == ("ok", "firing"))
    assert states() == expected
