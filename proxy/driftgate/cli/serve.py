"""`driftgate serve`: wiring the relay, the auditor and the admin port, and taking them down in order."""

import asyncio
import gc
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import click
import structlog
import uvloop
from aiohttp import web

from driftgate.admin import Proxy, admin_app
from driftgate.admin.chores import announce_changes, prune_hourly
from driftgate.audit import Auditor
from driftgate.cli.logs import LineSink, logging_to_stderr
from driftgate.cli.options import with_settings
from driftgate.config import ConfigError
from driftgate.doctor import Preflight
from driftgate.policy import load_policy
from driftgate.relay import Relay
from driftgate.settings import Address, ServeSettings

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Service:
    url: str
    admin_url: str
    proxy: Proxy

    @property
    def auditor(self) -> Auditor:
        return self.proxy.auditor


@asynccontextmanager
async def serving(settings: ServeSettings, dropped_lines: Callable[[], int] = int) -> AsyncIterator[Service]:
    """Run the proxy. Leaving the block drains it: open requests, then queued audits, then the ledger."""
    policy = load_policy(settings.policy)
    async with AsyncExitStack() as stack:
        auditor = await stack.enter_async_context(Auditor(settings, policy, command="serve", resume=True))
        preflight = Preflight(settings, auditor.candidate, auditor.reference)
        await stack.enter_async_context(preflight)
        relay = Relay(settings, auditor)
        stack.push_async_callback(relay.close)
        proxy = Proxy(
            auditor, relay, lambda: {"doctor": preflight.report, "log_lines_dropped": dropped_lines()}
        )
        if settings.webhook:
            _in_background(stack, announce_changes(proxy, settings.webhook.get_secret_value()))
        if settings.keep_days:
            _in_background(stack, prune_hourly(proxy, settings.keep_days))
        app = admin_app(proxy)
        traffic, url = await _listen(stack, relay.runner(), settings.listen, "--listen")
        _, admin_url = await _listen(stack, web.AppRunner(app, access_log=None), settings.admin, "--admin")
        log.info(
            "listening",
            url=url,
            admin=admin_url,
            mode=settings.mode,
            sample_rate=settings.sample_rate,
            policy=settings.policy,
        )
        try:
            yield Service(url, admin_url, proxy)
        finally:
            await traffic.stop()
            await relay.drain(settings.drain_seconds)
            await auditor.finish(settings.drain_audit_seconds)


def _in_background(stack: AsyncExitStack, work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)


async def _reload(proxy: Proxy) -> None:
    try:
        await proxy.reload_policy()
    except ConfigError as error:
        log.error("policy not reloaded", detail=str(error))


async def _listen(
    stack: AsyncExitStack, runner: web.AppRunner, address: Address, flag: str
) -> tuple[web.TCPSite, str]:
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    site = web.TCPSite(runner, address.host, address.port, backlog=4096)
    try:
        await site.start()
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"{flag}: cannot listen on {address}: {why}") from error
    return site, f"http://{Address(*runner.addresses[0][:2])}"


async def _until_signalled(settings: ServeSettings, sink: LineSink) -> None:
    stop = asyncio.Event()
    task = asyncio.current_task()
    assert task is not None

    def signalled() -> None:
        if stop.is_set():
            task.cancel()
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled)
    with suppress(asyncio.CancelledError):
        async with serving(settings, lambda: sink.dropped) as service:
            reloads: list[asyncio.Task[None]] = []
            asyncio.get_running_loop().add_signal_handler(
                signal.SIGHUP, lambda: reloads.append(asyncio.create_task(_reload(service.proxy)))
            )
            await stop.wait()
            log.info("draining", detail="a second signal stops at once")
    log.info("stopped")


@click.command()
@with_settings(ServeSettings)
def serve(settings: ServeSettings) -> None:
    """Relay traffic to the candidate, and audit a sample of it on the reference."""
    # Each request in flight takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Large replies are parsed in threads. These keep such a thread from holding up the event loop: it hands
    # over the GIL sooner, and the collector, which cannot be interrupted, seldom runs and has less to walk.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    gc.set_threshold(50_000, 50, 100)
    with logging_to_stderr(settings.log_format) as sink:
        uvloop.run(_until_signalled(settings, sink))
