"""What each child of the supervisor runs. It takes orders through a pipe, and ignores signals."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

import structlog

from driftgate.admin import Proxy
from driftgate.config import ConfigError
from driftgate.policy import Policy
from driftgate.service.door import Door
from driftgate.service.halves import auditing, relaying
from driftgate.settings import ServeSettings

DRAIN, STOP, RELOAD = b"d", b"s", b"r"

log = structlog.get_logger()


class Orders:
    def __init__(self, pipe: int) -> None:
        self.drain = asyncio.Event()
        self.on_reload: Callable[[], object] = lambda: None
        self._pipe = pipe
        self._task = asyncio.current_task()
        asyncio.get_running_loop().add_reader(pipe, self._read)

    def _read(self) -> None:
        order = os.read(self._pipe, 1)
        if not order:  # the supervisor was killed, and an orphan would hold on to the ports
            os._exit(1)
        elif order == RELOAD:
            self.on_reload()
        elif order == DRAIN:
            self.drain.set()
        elif self._task:
            self._task.cancel()


async def relay(
    settings: ServeSettings, policy: Policy, traffic: socket.socket, doors: tuple[Door, Door], pipe: int
) -> None:
    orders = Orders(pipe)
    with suppress(asyncio.CancelledError):
        async with relaying(settings, policy, traffic, doors[0].connect, doors[1].connect):
            await orders.drain.wait()


async def audit(
    settings: ServeSettings,
    policy: Policy,
    admin: socket.socket,
    door: Door,
    pipe: int,
    dropped_lines: Callable[[], int],
    started: Callable[[], None],
) -> None:
    orders, loop = Orders(pipe), asyncio.get_running_loop()
    with suppress(asyncio.CancelledError):
        async with auditing(settings, policy, admin, dropped_lines) as proxy, asyncio.TaskGroup() as reloads:
            orders.on_reload = lambda: reloads.create_task(_reload(proxy))
            loop.add_reader(door.inside, _let_in, door, proxy)
            started()
            await orders.drain.wait()
            orders.on_reload = lambda: None
            log.info("draining", detail="a second signal stops at once")
    log.info("stopped")


def _let_in(door: Door, proxy: Proxy) -> None:
    if end := door.accept():
        proxy.hub.accept(end)


async def _reload(proxy: Proxy) -> None:
    try:
        await proxy.reload_policy()
    except ConfigError as error:
        log.error("policy not reloaded", detail=str(error))
