"""The relays that are compared, and how each is started."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.relay import BenchError
from bench.relay.processes import HOST, free_ports, module, running, url
from tests.real.process import installed, run

NGINX, ROUTER, BARE = "nginx", "vllm-router", "aiohttp"
UNSAMPLED, SAMPLED, ALL_SAMPLED = "driftgate-0", "driftgate-5", "driftgate-100"
RATES = {UNSAMPLED: 0, SAMPLED: 0.05, ALL_SAMPLED: 1}

PROGRAM = sys.executable, "-m", "driftgate"
ROUTER_VERSION = "0.1.17"
ROUTER_VARIABLE = "DRIFTGATE_BENCH_ROUTER"

TITLES = {
    NGINX: "nginx",
    ROUTER: f"vllm-router {ROUTER_VERSION}",
    BARE: "bare aiohttp",
    **{name: f"driftgate at {rate:.0%}" for name, rate in RATES.items()},
}

_NGINX_CONFIG = """
daemon off;
worker_processes 1;
pid nginx.pid;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_temp_path body;
    client_body_buffer_size 1m;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    keepalive_requests 1000000;
    upstream mock {{ server {host}:{upstream}; keepalive 512; keepalive_requests 1000000; }}
    server {{
        listen {host}:{port} backlog=4096;
        location / {{
            proxy_pass http://mock;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""


@dataclass
class Relay:
    name: str
    pid: int
    port: int
    admin: int | None = None
    """Only driftgate has one."""
    sampled: int = 0
    """Requests that it has sampled, as the candidate saw them."""

    @property
    def title(self) -> str:
        return TITLES.get(self.name, self.name)


@contextmanager
def nginx(upstream: int) -> Iterator[Relay]:
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        raise BenchError("nginx is not installed. Install it, or leave it out with --relays.")
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "nginx.conf")
        config.write_text(_NGINX_CONFIG.format(host=HOST, port=port, upstream=upstream))
        with running([program, "-p", folder, "-c", str(config), "-e", "stderr"], port) as pid:
            yield Relay(NGINX, pid, port)


@contextmanager
def router(upstream: int) -> Iterator[Relay]:
    """Round robin is its cheapest policy: the default one also indexes each prompt."""
    program = os.environ.get(ROUTER_VARIABLE) or str(
        installed(f"vllm-router-{ROUTER_VERSION}", _install_router) / "bin" / "vllm-router"
    )
    port, metrics = free_ports(2)
    command = [
        *(program, "--host", HOST, "--port", str(port), "--worker-urls", url(upstream)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics)),
        *("--policy", "round_robin", "--log-level", "error", "--worker-startup-check-interval", "1"),
    ]
    with running(command, port) as pid:
        yield Relay(ROUTER, pid, port)


def _install_router(prefix: Path) -> None:
    run([sys.executable, "-m", "venv", prefix])
    pip = [prefix / "bin" / "python", "-m", "pip"]
    run([*pip, "install", "--only-binary", ":all:", f"vllm-router=={ROUTER_VERSION}"])


@contextmanager
def bare(upstream: int) -> Iterator[Relay]:
    (port,) = free_ports(1)
    with running(module("bare", port, url(upstream)), port) as pid:
        yield Relay(BARE, pid, port)


OTHERS = {NGINX: nginx, ROUTER: router, BARE: bare}


@contextmanager
def driftgate(
    name: str, candidate: str, reference: str, flags: Sequence[str] = (), program: Sequence[str] = PROGRAM
) -> Iterator[Relay]:
    port, admin = free_ports(2)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *(*program, "serve", "--candidate", candidate, "--reference", reference),
            *("--listen", f"{HOST}:{port}", "--admin", f"{HOST}:{admin}", "--ledger", f"{folder}/bench.db"),
            *("--sample-rate", str(RATES[name]), "--reference-tokens-per-second", "1000000000"),
            *("--preflight", "off", *flags),
        ]
        with running(command, admin, "/readyz") as pid:
            yield Relay(name, pid, port, admin)
