"""Starts and stops the two parts of `serve`: the relay, and the auditor with its admin port."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from driftgate.audit import Auditor
from driftgate.audit.doctor import Preflight
from driftgate.core.config import ConfigError
from driftgate.core.policy import Policy, load_policy
from driftgate.core.setting_types import Address
from driftgate.serve.admin import Proxy, admin_app
from driftgate.serve.admin.retention import prune_hourly
from driftgate.serve.admin.webhook import announce_changes
from driftgate.serve.ipc import AuditClient, AuditServer
from driftgate.serve.ipc.editor import Editor
from driftgate.serve.ipc.messages import RelayState
from driftgate.serve.relay import Relay
from driftgate.serve.relay.capture import Capture
from driftgate.settings import MIB, ServeSettings

BACKLOG = 4096
_FIRST_STATE_SECONDS = 10
"""How long a new relay waits for the auditor to say whether the breaker is tripped."""
_INHERITED_STATE_SECONDS = 1
"""The same wait, for a restarted relay that has inherited the last state."""
_HAND_OVER_SECONDS = 5

Connect = Callable[[], socket.socket]


def listener(address: Address, flag: str) -> socket.socket:
    try:
        family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family, backlog=BACKLOG)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"{flag}: cannot listen on {address}: {why}") from error


def url_of(listening: socket.socket) -> str:
    return f"http://{Address(*listening.getsockname()[:2])}"


def with_bound_port(settings: ServeSettings, traffic: socket.socket) -> ServeSettings:
    """Put the bound port in the settings, for the dashboard to show. With port 0 the system chose it."""
    return settings.model_copy(update={"listen": settings.listen._replace(port=traffic.getsockname()[1])})


@asynccontextmanager
async def relaying(
    settings: ServeSettings,
    policy: Policy,
    traffic: socket.socket,
    to_auditor: Connect,
    to_editor: Connect | None,
    hurry: asyncio.Event,
    inherited: RelayState | None = None,
) -> AsyncIterator[None]:
    """Run a relay. Leaving the block closes the port, and waits for open requests unless `hurry` is set."""
    async with AsyncExitStack() as stack:
        audits = AuditClient(inherited or RelayState(settings, policy), to_auditor)
        stack.push_async_callback(audits.close, _HAND_OVER_SECONDS)
        relay = Relay(audits, Editor(to_editor))
        stack.push_async_callback(relay.close)
        await _wait_unless_hurried(
            hurry, audits.informed.wait(), _INHERITED_STATE_SECONDS if inherited else _FIRST_STATE_SECONDS
        )
        accepting = await relay.clients.accept(traffic, BACKLOG)
        try:
            yield
        finally:
            accepting.close()
            await _wait_unless_hurried(hurry, relay.drain(settings.drain_seconds))
            await relay.drain(0)  # marks the requests that are cut off next as ended by the shutdown


@asynccontextmanager
async def auditing(
    settings: ServeSettings,
    policy: Policy,
    admin: socket.socket,
    dropped_lines: Callable[[], int],
    hurry: asyncio.Event,
    inherited: RelayState | None = None,
) -> AsyncIterator[Proxy]:
    """Run the auditor and the admin port.

    Leave the block only after the relays have ended. Leaving waits for queued audits, unless `hurry` is set.
    """
    async with AsyncExitStack() as stack:
        auditor = await stack.enter_async_context(Auditor(settings, policy, command="serve", resume=True))
        preflight = await stack.enter_async_context(Preflight(settings, auditor.candidate, auditor.reference))
        capture = settings.capture and Capture(
            settings.capture, int(settings.capture_mib * MIB), settings.capture_files
        )
        audit_server = AuditServer(settings, auditor, inherited)
        if capture:
            stack.push_async_callback(asyncio.to_thread, capture.close)
            audit_server.on_capture = capture.add
        stack.push_async_callback(audit_server.close)

        def extras() -> dict[str, Any]:
            captured = capture and capture.state(int(audit_server.meter["capture_dropped",]))
            return {"capture": captured, "doctor": preflight.report, "log_lines_dropped": dropped_lines()}

        proxy = Proxy(audit_server, extras)
        if settings.webhook:
            _in_background(stack, announce_changes(proxy, settings.webhook.get_secret_value()))
        if settings.keep_days:
            _in_background(stack, prune_hourly(auditor.recorder.ledger, settings.keep_days))
        runner = web.AppRunner(admin_app(proxy), access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, admin, backlog=BACKLOG).start()
        yield proxy
        proxy.draining = True
        await audit_server.relays_gone(_HAND_OVER_SECONDS)
        await _wait_unless_hurried(hurry, auditor.finish(settings.drain_audit_seconds))


@dataclass(frozen=True, slots=True)
class Service:
    url: str
    admin_url: str
    proxy: Proxy

    @property
    def auditor(self) -> Auditor:
        return self.proxy.auditor


@asynccontextmanager
async def serving(settings: ServeSettings) -> AsyncIterator[Service]:
    """Run the relay and the auditor in the caller's event loop, with no other process."""
    policy, never = load_policy(settings.policy), asyncio.Event()
    with listener(settings.listen, "--listen") as traffic, listener(settings.admin, "--admin") as admin:
        settings = with_bound_port(settings, traffic)
        async with auditing(settings, policy, admin, int, never) as proxy:

            def to_auditor() -> socket.socket:
                ours, theirs = socket.socketpair()
                proxy.audit_server.accept(theirs)
                return ours

            async with relaying(settings, policy, traffic, to_auditor, None, never):
                await proxy.audit_server.sync()
                yield Service(url_of(traffic), url_of(admin), proxy)
                proxy.draining = True


async def _wait_unless_hurried(
    hurry: asyncio.Event, work: Coroutine[Any, Any, Any], seconds: float | None = None
) -> None:
    tasks = [asyncio.create_task(work), asyncio.create_task(hurry.wait())]
    try:
        await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _in_background(stack: AsyncExitStack, work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)
