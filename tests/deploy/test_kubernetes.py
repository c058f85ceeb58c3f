"""The manifests as Kustomize renders them. Their driftgate containers then run as processes."""

import json
import re
import subprocess
from contextlib import ExitStack

import pytest
import yaml
from yarl import URL

from driftgate.settings import ServeSettings
from tests.deploy.support import (
    WIDE_POLICY,
    assert_finishes_its_stream_when_stopped,
    free_ports,
    on_loopback,
    output,
    rendered,
    resource,
    running,
    tool,
    wait_until_answered,
)
from tests.support.postgres import PASSWORD, postgres
from tests.support.process import DRIFTGATE, eventually, fetch, lab
from tests.support.servers import COMPLETIONS, completion

pytestmark = pytest.mark.services

SECRETS = {"ledger-password": PASSWORD, "admin-token": "s3cret"}
HASH = "rollouts-pod-template-hash"


def pod(target):
    return resource(target, "Deployment", "llm")["spec"]["template"]


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)


def environment(container, metadata):
    """As the kubelet builds it: in order, each variable seeing those before it."""
    variables = {}
    for each in container["env"]:
        source = each.get("valueFrom", {})
        if "fieldRef" in source:
            kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", source["fieldRef"]["fieldPath"]).groups()
            variables[each["name"]] = metadata[kind][key]
        elif "secretKeyRef" in source:
            variables[each["name"]] = SECRETS[source["secretKeyRef"]["key"]]
        else:
            variables[each["name"]] = expand(each["value"], variables)
    return variables


@pytest.fixture(scope="module")
def cluster():
    """What the pods call: a PostgreSQL server, and a lab at each engine's address."""
    with postgres() as server, lab() as honest, lab("--fault", "weight-bits=4") as faulty:
        yield server, URL(honest).port, URL(faulty).port


@pytest.fixture
def localise(cluster, tmp_path):
    server, honest, faulty = cluster
    database = URL(server.new_database())
    (tmp_path / "policy.toml").write_text(WIDE_POLICY)

    def move(variables, is_faulty=False, **own):
        ports = dict.fromkeys(["127.0.0.1:8000", "candidate:8000"], faulty if is_faulty else honest)
        ports |= {"reference:8000": honest, "ledger:5432": database.port} | own
        moved = {name: on_loopback(value, ports) for name, value in variables.items()}
        ledger = URL(moved["DRIFTGATE_LEDGER"]).with_path(database.path)
        return moved | {"DRIFTGATE_LEDGER": str(ledger), "DRIFTGATE_POLICY": str(tmp_path / "policy.toml")}

    return move


@pytest.fixture
def start_pod(localise, tmp_path):
    with ExitStack() as stack:

        def start(target, labels=None, is_faulty=False):
            template = pod(target)
            (container,) = template["spec"]["containers"]
            variables = environment(container, {"labels": template["metadata"]["labels"] | (labels or {})})
            ports = dict(zip((each["name"] for each in container["ports"]), free_ports(2), strict=True))
            own = {f"0.0.0.0:{each['containerPort']}": ports[each["name"]] for each in container["ports"]}
            variables = localise(variables, is_faulty, **own) | {"DRIFTGATE_SAMPLE_RATE": "1"}
            process = stack.enter_context(running([*DRIFTGATE, *container["args"]], variables, cwd=tmp_path))
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                get = container[probe]["httpGet"]
                wait_until_answered(f"http://127.0.0.1:{ports[get['port']]}{get['path']}")
            process.url, process.admin = (f"http://127.0.0.1:{ports[name]}" for name in ("http", "admin"))
            return process

        yield start


def verdict(process, query=""):
    return fetch(f"{process.admin}/verdict{query}")[1]["verdict"]


def send(process, count=20):
    for number in range(count):
        assert fetch(process.url + COMPLETIONS, completion(f"Story {number}", max_tokens=16))[0] == 200


@pytest.mark.parametrize("target", ["shared", "sidecar", "argo", "flagger", "replay-job.yaml"])
def test_the_built_in_kinds_fit_their_schemas(target, tmp_path):
    resources = list(yaml.safe_load_all(rendered(target)))
    assert {each["metadata"]["namespace"] for each in resources} == {"llm"}
    built_in = [each for each in resources if "." not in each["apiVersion"]]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(built_in))
    report = output(tool("kubernetes-validate"), "--strict", tmp_path / "all.yaml")
    assert report.count("passed for resource") == len(built_in) > 0


@pytest.mark.parametrize("target", ["argo", "flagger"])
def test_each_gates_url_leads_to_the_admin_port(target):
    service, template = resource(target, "Service", "llm-gate")["spec"], pod(target)
    (port,), (container,) = service["ports"], template["spec"]["containers"]
    urls = [URL(each) for each in re.findall(r"url: (\S+)", rendered(target))]
    assert {(url.host, url.port) for url in urls} == {("llm-gate.llm.svc", port["port"])}
    assert service["selector"] == template["metadata"]["labels"]
    number = next(each["containerPort"] for each in container["ports"] if each["name"] == port["targetPort"])
    assert {"name": "DRIFTGATE_ADMIN", "value": f"0.0.0.0:{number}"} in container["env"]


def test_the_engine_outlives_the_drain_and_names_the_run(cluster):
    template = pod("sidecar")
    spec = template["spec"]
    (engine,), (container,) = spec["initContainers"], spec["containers"]
    variables = environment(container, template["metadata"])
    ours = {name.removeprefix("DRIFTGATE_").lower() for name in variables if name.startswith("DRIFTGATE_")}
    assert ours <= ServeSettings.model_fields.keys()
    assert engine["restartPolicy"] == "Always"
    assert engine["image"] in variables["DRIFTGATE_RUN"]
    pause = container["lifecycle"]["preStop"]["exec"]["command"][1]
    waits = pause, variables["DRIFTGATE_DRAIN_SECONDS"], variables["DRIFTGATE_DRAIN_AUDIT_SECONDS"]
    assert sum(map(float, waits)) < spec["terminationGracePeriodSeconds"]
    probe = engine["readinessProbe"]["exec"]["command"]
    output(*(on_loopback(word, {"127.0.0.1:8000": cluster[1]}) for word in probe))


def test_a_stopped_pod_finishes_its_stream(start_pod):
    process = start_pod("sidecar")
    assert_finishes_its_stream_when_stopped(process)


def test_flaggers_canary_pods_share_a_run_that_the_primary_is_not_in(start_pod):
    primary = start_pod("flagger", {"app": "llm-primary"})
    busy, asked = start_pod("flagger"), start_pod("flagger")
    send(primary)
    eventually(lambda: verdict(primary) == "pass")
    assert verdict(asked) == "undecided"
    send(busy)
    eventually(lambda: verdict(asked) == "pass")


def test_argos_stable_pods_do_not_speak_for_the_canary(start_pod):
    stable, canary = start_pod("argo", {HASH: "old"}), start_pod("argo", {HASH: "new"}, is_faulty=True)
    send(stable)
    send(canary)
    eventually(lambda: (verdict(stable, "?run=old"), verdict(canary, "?run=new")) == ("pass", "fail"))
    assert verdict(stable, "?run=new") == "undecided"


@pytest.mark.parametrize(("is_faulty", "status"), [(False, 0), (True, 1)])
def test_every_pod_of_the_job_ends_with_the_whole_logs_verdict(localise, tmp_path, is_faulty, status):
    job = resource("replay-job.yaml", "Job", "replay")["spec"]
    (container,) = job["template"]["spec"]["containers"]
    requests = (json.dumps(completion(f"Story {number}", max_tokens=16)) for number in range(24))
    (tmp_path / "requests.jsonl").write_text("\n".join(requests))
    assert job["parallelism"] == job["completions"]
    with ExitStack() as stack:
        pods = []
        for index in range(job["completions"]):
            metadata = {
                "labels": {"batch.kubernetes.io/controller-uid": "uid"},
                "annotations": {"batch.kubernetes.io/job-completion-index": str(index)},
            }
            variables = localise(environment(container, metadata), is_faulty)
            words = [expand(word, variables).replace("/logs", str(tmp_path)) for word in container["args"]]
            pods.append(stack.enter_context(running([*DRIFTGATE, *words], variables, stdout=subprocess.PIPE)))
        verdicts = [json.loads(each.communicate(timeout=120)[0]) for each in pods]
    assert {each.returncode for each in pods} == {status}
    assert len({each["run"]["id"] for each in verdicts}) == 1
    assert is_faulty or {each["audits"]["clean"] for each in verdicts} == {24}
