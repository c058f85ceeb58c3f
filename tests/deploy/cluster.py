"""A Kubernetes API server of the tests' own, on loopback. It has no nodes and no controllers."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import trustme

from tests.deploy.support import cluster_tool, free_ports, output, running
from tests.support.process import eventually


class Cluster:
    def __init__(self, folder):
        # Nothing is inherited, so neither program can find the developer's own cluster.
        self.variables = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def attempt(self, program, *arguments, **options):
        """Runs helm or kubectl, which may fail."""
        command = [cluster_tool(program), *arguments]
        return subprocess.run(
            command, env=self.variables, capture_output=True, text=True, timeout=120, **options
        )

    def kubectl(self, *arguments, **options):
        return output(cluster_tool("kubectl"), *arguments, env=self.variables, **options)

    def create(self, resources, *flags):
        everything = {"apiVersion": "v1", "kind": "List", "items": resources}
        return self.kubectl("create", "--filename=-", *flags, input=json.dumps(everything))

    def add_kinds(self, *kinds):
        """Defines each (group, version, kind), without a schema: any spec is accepted."""
        self.create([_definition(*each) for each in kinds])
        self.kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")


def _definition(group, version, kind):
    plural, anything = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": anything}}
            ],
        },
    }


def _write_credentials(folder, port):
    authority, token = trustme.CA(), secrets.token_hex()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tests", "cluster": server}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))


@contextmanager
def api_server(folder):
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    _write_credentials(folder, port)
    commands = {
        "etcd": [
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={clients}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # the others refuse a loopback address
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=tests",
            "--service-account-key-file=server.pem",
            "--service-account-signing-key-file=server.pem",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the default account
        ],
    }
    cluster, log, processes = Cluster(folder), folder / "log", []
    with ExitStack() as stack:
        stream = stack.enter_context(log.open("w"))
        for name, flags in commands.items():
            command = [cluster_tool(name), *flags]
            processes.append(stack.enter_context(running(command, cwd=folder, stdout=stream, stderr=stream)))
            stack.callback(processes[-1].kill)  # their data is thrown away, and a clean stop is slow

        def ready():
            assert all(each.poll() is None for each in processes), log.read_text()[-4000:]
            return cluster.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

        eventually(ready, 120)
        yield cluster
