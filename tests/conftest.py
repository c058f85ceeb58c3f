import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import asyncio
import socket
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web
from hypothesis import settings

from driftgate.lab import ENGINE, Faults, LabConfig, create_app
from driftgate.serve.processes import serving
from driftgate.settings import ServeSettings
from tests.support.postgres import postgres
from tests.support.process import lab
from tests.support.servers import Backend, Proxy

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in os.environ:
        if name.startswith("DRIFTGATE_") and not name.startswith("DRIFTGATE_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def listen(stack):
    async def start(app, port=0):
        big = 1 << 17
        runner = web.AppRunner(
            app, handler_cancellation=True, auto_decompress=False, shutdown_timeout=0.01, max_field_size=big
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    return start


@pytest.fixture
def start_lab(listen):
    """Starts the tiny model. Keywords are fields of `Faults` or of `LabConfig`."""

    async def start(port=0, **options):
        faults = {name: options.pop(name) for name in list(options) if hasattr(Faults(), name)}
        app = create_app(LabConfig(faults=Faults(**faults), **options))
        backend = Backend(engine=app[ENGINE])
        app.middlewares.append(backend.middleware)
        backend.url = await listen(app, port)
        return backend

    return start


@pytest.fixture(scope="module")
def honest():
    """The URL of a sound lab, in a process of its own."""
    with lab() as url:
        yield url


@pytest.fixture(scope="session")
def database():
    with postgres() as server:
        yield server


@pytest.fixture
def start_mock(listen):
    """Starts a server that says it is vLLM, and leaves every other request to `handler`."""

    async def start(handler):
        async def models(request):
            return web.json_response({"data": [{"id": "lab", "owned_by": "vllm"}]})

        backend = Backend(tamper=lambda request, _: handler(request))
        app = web.Application(middlewares=[backend.middleware], client_max_size=1 << 30)
        app.router.add_get("/v1/models", models)
        backend.url = await listen(app)
        return backend

    return start


@pytest.fixture
def start_raw(stack):
    """Starts a server that answers each request with exactly `reply`, then hangs up."""

    async def start(reply):
        async def answer(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(reply)
            writer.close()

        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        stack.callback(server.close)
        return Backend(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    return start


@pytest.fixture
def dead():
    """A port that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield Backend(url=f"http://127.0.0.1:{held.getsockname()[1]}")


@pytest.fixture
def write_policy(tmp_path):
    def write(text):
        path = tmp_path / "policy.toml"
        path.write_text(text)
        return str(path)

    return write


@pytest.fixture
def start_proxy(stack, tmp_path, dead):
    """Starts the proxy, auditing everything. Without a reference, it gets a dead one."""

    async def start(candidate, reference=dead, within=stack, **options):
        defaults = {"listen": "127.0.0.1:0", "admin": "127.0.0.1:0", "ledger": str(tmp_path / "ledger.db")}
        defaults |= {"sample_rate": 1, "drain_seconds": 0.05, "drain_audit_seconds": 0.01}
        defaults |= {"candidate_logprobs": "raw"}  # so that the candidate sees no call but the test's own
        defaults |= {"preflight": "off"}
        chosen = ServeSettings(candidate=candidate.url, reference=reference.url, **defaults | options)
        service = await within.enter_async_context(serving(chosen))
        client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        await stack.enter_async_context(client)
        await service.auditor.identified.wait()
        return Proxy(service, chosen, client)

    return start


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold the time, as gzip's do, and parallel workers must agree on every test's name."""
    return argname if isinstance(val, bytes) else None
