"""The main functions of the relay and audit processes. They take orders through a pipe, not by signals."""

import asyncio
import os
import socket
from collections.abc import Callable

import structlog

from driftgate.core.config import ConfigError
from driftgate.core.policy import Policy
from driftgate.serve.admin import Proxy
from driftgate.serve.processes.heap import return_large_blocks, trim_heap_regularly
from driftgate.serve.processes.shared_state import SharedState
from driftgate.serve.processes.socket_broker import SocketBroker
from driftgate.serve.processes.startup import auditing, relaying
from driftgate.settings import ServeSettings

DRAIN, FINISH, HURRY, RELOAD = b"d", b"f", b"h", b"r"
"""FINISH tells the auditor that the relays have ended."""

log = structlog.get_logger()


class Orders:
    """The supervisor's orders as events, so that none is lost while the child is starting or stopping."""

    def __init__(self, pipe: int) -> None:
        self._given = {order: asyncio.Event() for order in (DRAIN, FINISH, HURRY, RELOAD)}
        self._pipe = pipe
        asyncio.get_running_loop().add_reader(pipe, self._read)

    def __getitem__(self, order: bytes) -> asyncio.Event:
        return self._given[order]

    def _read(self) -> None:
        order = os.read(self._pipe, 1)
        if not order:  # the supervisor was killed, so exit rather than keep the ports as an orphan
            os._exit(1)
        self._given[order].set()


async def relay(
    settings: ServeSettings,
    policy: Policy,
    traffic: socket.socket,
    brokers: tuple[SocketBroker, SocketBroker],
    pipe: int,
    shared: SharedState,
) -> None:
    orders, to_auditor, to_editor = Orders(pipe), brokers[0].connect, brokers[1].connect
    return_large_blocks()
    async with relaying(settings, policy, traffic, to_auditor, to_editor, orders[HURRY], shared.load()):
        await orders[DRAIN].wait()


async def audit(
    settings: ServeSettings,
    policy: Policy,
    admin: socket.socket,
    broker: SocketBroker,
    pipe: int,
    shared: SharedState,
    dropped_lines: Callable[[], int],
    started: Callable[..., None],
) -> None:
    orders, loop = Orders(pipe), asyncio.get_running_loop()
    trim_heap_regularly()
    if inherited := shared.load():
        settings, policy = inherited.settings, inherited.policy
    async with (
        auditing(settings, policy, admin, dropped_lines, orders[HURRY], inherited) as proxy,
        asyncio.TaskGroup() as group,
    ):
        proxy.audit_server.on_state = shared.save
        shared.save(proxy.audit_server.state)
        reloads = group.create_task(_reload_when(orders[RELOAD], proxy, shared))
        loop.add_reader(broker.listener, _accept_relay, broker, proxy)
        started(**settings.model_dump(include={"mode", "sample_rate", "policy", "workers"}))
        await orders[DRAIN].wait()
        proxy.draining = True
        reloads.cancel()
        log.info("draining", detail="a second signal stops at once")
        await orders[FINISH].wait()
    log.info("stopped")


def _accept_relay(broker: SocketBroker, proxy: Proxy) -> None:
    if end := broker.accept():
        proxy.audit_server.accept(end)


async def _reload_when(asked: asyncio.Event, proxy: Proxy, shared: SharedState) -> None:
    while await asked.wait():
        asked.clear()
        try:
            with shared.reloading():
                await proxy.reload_policy()
                await proxy.audit_server.sync()  # which also saves the policy for the next auditor
        except ConfigError as error:
            log.error("policy not reloaded", detail=str(error))
