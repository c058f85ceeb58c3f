"""The chart, installed by Helm on a real API server. What the server then holds is run as processes."""

import json
import os
import re
import urllib.error
import urllib.request
from base64 import b64decode
from contextlib import ExitStack
from itertools import count

import pytest
import yaml
from yarl import URL

from driftgate.settings import ServeSettings, load_settings
from tests.deploy.cluster import api_server
from tests.deploy.support import (
    DOCKER,
    ROOT,
    WIDE_POLICY,
    assert_finishes_its_stream_when_stopped,
    free_ports,
    running,
    wait_until_answered,
)
from tests.support.process import DRIFTGATE, eventually, fetch, lab
from tests.support.servers import COMPLETIONS, completion

pytestmark = pytest.mark.services

CHART = DOCKER / "helm"
TOKEN = "s3cret"
REQUIRED = {
    "image": "driftgate:0.1.0",
    "adminToken": {"secretName": "driftgate"},
    "settings": {"candidate": "http://llm-canary:8000", "reference": "http://reference:8000"},
}
POSTGRES = {"ledger": {"secretName": "driftgate"}}
ARGO = {"analysisTemplate": {"enabled": True}}
MONITOR = {"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
PLACEMENT = {
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
}
EVERYTHING = POSTGRES | ARGO | MONITOR | PLACEMENT | {"replicas": 2, "podAnnotations": {"team": "llm"}}
NUMBERS = count()


def with_required(values):
    return REQUIRED | values | {"settings": REQUIRED["settings"] | values.get("settings", {})}


class Release:
    """A release called gateway, in a namespace of its own."""

    def __init__(self, cluster, ledger_url):
        self.cluster, self.namespace = cluster, f"llm-{next(NUMBERS)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        secret = {"admin-token": TOKEN, "ledger-url": ledger_url, "reference": "reference-key"}
        name = {"name": "driftgate", "namespace": self.namespace}
        cluster.create(
            [
                {
                    "apiVersion": "v1",
                    "kind": "Namespace",
                    "metadata": {"name": self.namespace, "labels": labels},
                },
                {"apiVersion": "v1", "kind": "Secret", "metadata": name, "stringData": secret},
            ]
        )

    def helm(self, verb, values, *flags):
        """Install or upgrade, and read back what the namespace then holds."""
        arguments = verb, "gateway", CHART, "--namespace", self.namespace, "--values=-", *flags
        done = self.cluster.attempt("helm", *arguments, input=yaml.safe_dump(with_required(values)))
        assert (done.returncode, done.stderr) == (0, "")
        kinds = "deployments,services,secrets,poddisruptionbudgets,servicemonitors,analysistemplates"
        found = json.loads(self.cluster.kubectl("get", kinds, "--namespace", self.namespace, "--output=json"))
        self.resources = {(each["kind"], each["metadata"]["name"]): each for each in found["items"]}
        self.pod = self.spec("Deployment")["template"]
        (self.container,) = self.pod["spec"]["containers"]

    def spec(self, kind, name="gateway"):
        return self.resources[kind, name]["spec"]

    def value(self, source):
        """Of a container's variable, or of an analysis's argument."""
        if "valueFrom" in source:
            where = source["valueFrom"]["secretKeyRef"]
            return b64decode(self.resources["Secret", where["name"]]["data"][where["key"]]).decode()
        assert "$(" not in source["value"].replace("$$", ""), "the kubelet would expand this"
        return source["value"].replace("$$", "$")

    def variables(self):
        return {each["name"]: self.value(each) for each in self.container["env"]}

    def port_behind(self, service, port):
        """The name of the container's port that a Service's port, by name or by number, leads to."""
        spec = self.spec("Service", service)
        assert spec["selector"] == self.pod["metadata"]["labels"]
        (target,) = (each["targetPort"] for each in spec["ports"] if port in (each["name"], each["port"]))
        return target


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_kinds(
            ("argoproj.io", "v1alpha1", "AnalysisTemplate"), ("monitoring.coreos.com", "v1", "ServiceMonitor")
        )
        yield cluster


@pytest.fixture
def release(cluster, database):
    return Release(cluster, database.new_database())


@pytest.fixture
def auditing(honest):
    """Values with which a pod soon reaches a verdict. The policy comes from a volume."""

    def values(**settings):
        own = {"candidate": honest, "reference": honest, "sample_rate": 1, "policy": "/policy/wide.toml"}
        return {
            "settings": own | settings,
            "volumes": [{"name": "policy", "configMap": {"name": "policy"}}],
            "volumeMounts": [{"name": "policy", "mountPath": "/policy"}],
        }

    return values


@pytest.fixture
def start_pod(release, tmp_path):
    """Does the kubelet's work, with a folder for each volume and a loopback port for each port."""
    with ExitStack() as stack:

        def start():
            container, root = release.container, tmp_path / f"pod-{next(NUMBERS)}"
            mounts = {each["mountPath"] for each in container["volumeMounts"]}
            for path in mounts:
                (root / path[1:]).mkdir(parents=True)
            (root / "policy/wide.toml").write_text(WIDE_POLICY)
            hosts = {
                each["name"]: f"127.0.0.1:{port}"
                for each, port in zip(container["ports"], free_ports(2), strict=True)
            }
            moved = {f"0.0.0.0:{each['containerPort']}": hosts[each["name"]] for each in container["ports"]}
            variables = {
                name: f"{root}{value}" if value.rpartition("/")[0] in mounts else moved.get(value, value)
                for name, value in release.variables().items()
            }
            process = stack.enter_context(running([*DRIFTGATE, *container["args"]], variables, cwd=root))
            process.root, process.urls = root, {name: f"http://{host}" for name, host in hosts.items()}
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                get = container[probe]["httpGet"]
                wait_until_answered(process.urls[get["port"]] + get["path"])
            process.url = process.urls[release.port_behind("gateway", 80)]
            process.admin = process.urls[release.port_behind("gateway-admin", 8401)]
            eventually(lambda: all(map(verdict(process)["run"].get, ("candidate", "reference"))))
            return process

        yield start


def verdict(pod, query=""):
    return fetch(f"{pod.admin}/verdict{query}")[1]


def send(pod):
    return fetch(pod.url + COMPLETIONS, completion(f"Story {next(NUMBERS)}", max_tokens=16))[0]


def drive(pod, to):
    eventually(lambda: send(pod) and verdict(pod)["verdict"] == to, 60)


def measure(release, pod, name, revision):
    """One measurement of the AnalysisTemplate's metric `name`, by the rules of Argo's web provider."""
    spec = release.spec("AnalysisTemplate")
    given = {each["name"]: release.value(each) for each in spec["args"] if "valueFrom" in each}
    arguments = given | {"revision": revision}
    assert arguments.keys() == {each["name"] for each in spec["args"]}
    (text,) = (json.dumps(each) for each in spec["metrics"] if each["name"] == name)
    metric = json.loads(re.sub(r"\{\{args\.(\w+)\}\}", lambda found: arguments[found[1]], text))
    web = metric["provider"]["web"]
    url = URL(web["url"], encoded=True)
    assert url.host == f"gateway-admin.{release.namespace}.svc"
    request = urllib.request.Request(
        pod.urls[release.port_behind("gateway-admin", url.port)] + url.raw_path_qs,
        web.get("body", "").encode() or None,
        {each["key"]: each["value"] for each in web.get("headers", [])},
        method=web.get("method", "GET"),
    )
    try:
        with urllib.request.urlopen(request, timeout=10) as reply:
            result = json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return f"Error {error.code}"
    except json.JSONDecodeError:
        return "Successful"
    assert web["jsonPath"] == "{$}"
    if holds(metric["successCondition"], result):
        return "Successful"
    failed = "failureCondition" not in metric or holds(metric["failureCondition"], result)
    return "Failed" if failed else "Inconclusive"


def holds(condition, result):
    """Knows only comparisons that are joined by &&."""

    def compare(comparison):
        path, operator, literal = comparison.split()
        value = {"result": result}
        for key in path.split("."):
            value = value[key]
        expected = None if literal == "nil" else json.loads(literal)
        return {"==": value == expected, "!=": value != expected}[operator]

    return all(map(compare, condition.split(" && ")))


def gates(release, pod, revision):
    return [measure(release, pod, name, revision) for name in ("revision-passed", "verdict")]


WAITS, PROMOTES, ABORTS = ["Error 409", "Inconclusive"], ["Successful"] * 2, ["Error 409", "Failed"]


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["least", "everything"])
def test_the_chart_passes_lint(cluster, tmp_path, values):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(with_required(values)))
    done = cluster.attempt("helm", "lint", "--strict", CHART, "--values", tmp_path / "values.yaml")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_schema_knows_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    names = schema["properties"]["settings"]["propertyNames"]["enum"]
    assert ServeSettings.model_fields.keys() - names == set(), "add these to values.schema.json"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replicas": 2}, "Several replicas need a shared PostgreSQL ledger"),
        ({"replica": 2}, "'replica' not allowed"),
        ({"serviceMonitor": {"enable": True}}, "'enable' not allowed"),
        ({"ledger": {"url": "postgresql://ledger/driftgate"}}, "'url' not allowed"),
        ({"image": ""}, "/image"),
        ({"adminToken": {}}, "/adminToken/secretName"),
        ({"settings": {"candidate": ""}}, "/settings/candidate"),
        ({"settings": {"sample_rat": 1}}, "sample_rat'"),
        ({"settings": {"run": 1.10}}, "/settings/run"),
        ({"settings": {"drain_seconds": "2m"}}, "/settings/drain_seconds"),
        ({"settings": {"webhook": {"secretKeyRef": {"name": "chat"}}}}, "missing property 'key'"),
        ({"settings": {"preflight": False}}, "Put it in quotes"),
        ({"settings": {"ledger": "own.db"}}, "set ledger.secretName"),
        ({"settings": {"admin_token": "plain"}}, "set adminToken.secretName"),
        ({"settings": {"listen": "0.0.0.0:80"}}, "settings.listen is set by the chart"),
    ],
)
def test_a_mistake_is_refused_by_name(cluster, values, complaint):
    done = cluster.attempt(
        "helm", "template", CHART, "--values=-", input=yaml.safe_dump(with_required(values))
    )
    assert done.returncode == 1
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("option", "added"),
    [
        (POSTGRES | {"replicas": 3}, "PodDisruptionBudget"),
        (MONITOR, "ServiceMonitor"),
        (ARGO, "AnalysisTemplate"),
    ],
)
def test_each_option_installs_and_can_be_turned_off_and_on(release, option, added):
    always = {("Deployment", "gateway"), ("Service", "gateway"), ("Service", "gateway-admin")}
    for verb, values in [("install", option), ("upgrade", {}), ("upgrade", option)]:
        release.helm(verb, values)
        made = {each for each in release.resources if each[0] != "Secret"}
        assert made == always | ({(added, "gateway")} if values else set())
        assert release.spec("Deployment")["replicas"] == values.get("replicas", 1)
        assert release.variables()["DRIFTGATE_LEDGER"].startswith("postgresql://") == ("ledger" in values)


def test_the_pod_is_placed_as_asked_and_meets_the_restricted_standard(release):
    release.helm("install", EVERYTHING)
    assert {field: release.pod["spec"][field] for field in PLACEMENT} == PLACEMENT
    assert release.pod["metadata"]["annotations"] == EVERYTHING["podAnnotations"]
    metadata = release.pod["metadata"] | {"name": "gateway", "namespace": release.namespace}
    assert "created" in release.cluster.create(
        [release.pod | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}]
    )
    deployment = json.dumps(release.resources["Deployment", "gateway"])
    assert TOKEN not in deployment
    assert "postgresql://" not in deployment


def test_the_documented_values_install(release):
    page = (ROOT / "docs/reference/deployment.md").read_text()
    values, steps = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    release.helm("install", values)
    analysis, template = steps["steps"][-1]["analysis"], release.spec("AnalysisTemplate")
    assert analysis["templates"] == [{"templateName": "gateway"}]
    needed = [each["name"] for each in template["args"] if "valueFrom" not in each]
    assert [each["name"] for each in analysis["args"]] == needed


def test_values_reach_driftgates_settings_unchanged(release, monkeypatch):
    plain = {
        "run": 'a "b": $(DRIFTGATE_ADMIN_TOKEN) $$ {{ c }} #d\\ é\n\t0123 ',
        "candidate_key": "0123",
        "max_requests": 1_000_000,
        "reference_tokens_per_second": 123_456_789.25,
        "large_sample_rate": 0.0000001,
        "sample_rate": 0,
        "preflight": "off",
        "drain_seconds": 600.5,
    }
    others = {
        "model_map": "a=b,c=d",
        "reference_key": {"secretKeyRef": {"name": "driftgate", "key": "reference"}},
        "hold_seconds": None,
    }
    flags = "--set=settings.capture_files=20000000,settings.drain_audit_seconds=20.5"
    release.helm("install", {"settings": plain | others}, flags)
    variables = release.variables()
    assert {
        name.removeprefix("DRIFTGATE_").lower() for name in variables
    } <= ServeSettings.model_fields.keys()
    monkeypatch.setattr(os, "environ", variables)
    settings = {
        name: value.get_secret_value() if hasattr(value, "get_secret_value") else value
        for name, value in load_settings(ServeSettings, {})
    }
    expected = plain | {
        "model_map": {"a": "b", "c": "d"},
        "reference_key": "reference-key",
        "hold_seconds": ServeSettings.model_fields["hold_seconds"].default,
        "capture_files": 20_000_000,
        "admin_token": TOKEN,
        "candidate_keepalive": 0,
    }
    assert {name: settings[name] for name in expected} == expected
    pause = int(release.container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert release.pod["spec"]["terminationGracePeriodSeconds"] > pause + 600.5 + 20.5


def test_a_pod_audits_is_scraped_and_finishes_its_stream_when_stopped(release, auditing, start_pod):
    release.helm("install", auditing() | MONITOR)
    pod = start_pod()
    drive(pod, "pass")
    assert verdict(pod, f"?run={release.namespace}/gateway")["verdict"] == "pass"
    assert {each.name for each in pod.root.iterdir()} == {"tmp", "policy"}, "the rest is read-only"

    monitor = release.resources["ServiceMonitor", "gateway"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    (service,) = (
        each["metadata"]
        for (kind, _), each in release.resources.items()
        if kind == "Service"
        and monitor["spec"]["selector"]["matchLabels"].items() <= each["metadata"]["labels"].items()
    )
    assert service["labels"][monitor["spec"]["jobLabel"]] == "driftgate"
    (endpoint,) = monitor["spec"]["endpoints"]
    url = pod.urls[release.port_behind(service["name"], endpoint["port"])] + endpoint["path"]
    with urllib.request.urlopen(url) as reply:
        assert b'driftgate_verdict{verdict="pass"} 1' in reply.read()

    assert_finishes_its_stream_when_stopped(pod)


def test_each_analysis_judges_only_its_own_build_on_every_replica(release, auditing, start_pod):
    """The builds answer at one URL and report one version, so the gateway cannot tell them apart."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    values = auditing(candidate=f"http://{address}", mode="block", run="llm & co/#1")
    release.helm("install", values | POSTGRES | ARGO | {"replicas": 2})

    def begin(revision):
        """The replica that was not told must leave the old verdict too."""
        assert measure(release, told, "new-run", revision) == "Successful"
        assert gates(release, other, revision) == WAITS
        eventually(lambda: verdict(told)["run"]["id"] == verdict(other)["run"]["id"])

    with lab("--listen", address):
        told, other = start_pod(), start_pod()
        begin("first")
        drive(told, "pass")
        eventually(lambda: gates(release, other, "first") == PROMOTES)

    with lab("--listen", address, "--fault", "weight-bits=4"):
        eventually(lambda: verdict(other)["verdict"] == "pass")  # the first build's, until it is told
        assert measure(release, other, "verdict", "faulty") == "Inconclusive"
        begin("faulty")
        drive(told, "fail")
        eventually(lambda: gates(release, other, "faulty") == ABORTS)
        eventually(lambda: send(other) == 503)

    with lab("--listen", address):
        assert measure(release, other, "verdict", "mended") == "Inconclusive"
        begin("mended")
        eventually(lambda: send(told) == send(other) == 200)
        drive(told, "pass")
        eventually(lambda: gates(release, other, "mended") == PROMOTES)
        begin("mended")  # a retry: what was audited since the abort may be the stable build's


def test_an_analysis_does_not_begin_while_the_ledger_is_away(release, auditing, start_pod, database):
    release.helm("install", auditing() | POSTGRES | ARGO)
    pod = start_pod()
    database.stop()
    try:
        assert measure(release, pod, "new-run", "first") == "Failed"
        assert send(pod) == 200
    finally:
        database.start()


def test_an_upgrade_keeps_the_verdict_unless_it_names_another_build(release, auditing, start_pod):
    release.helm("install", auditing(run="v1") | POSTGRES)
    old = start_pod()
    drive(old, "pass")
    release.helm("upgrade", auditing(run="v1", sample_rate=0.5) | POSTGRES)
    same = start_pod()
    eventually(lambda: verdict(same, "?run=v1")["verdict"] == "pass")
    release.helm("upgrade", auditing(run="v2") | POSTGRES)
    assert {verdict(pod, "?run=v2")["verdict"] for pod in (old, same, start_pod())} == {"undecided"}
