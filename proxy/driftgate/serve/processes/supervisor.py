"""The process that `serve` starts. It holds the ports, forks the others, and replaces any that dies or hangs.

It has no thread and no event loop, so forking is safe, and its children share the memory of its imports.
"""

import gc
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog
import uvloop

from driftgate.core.config import ConfigError, tls_context
from driftgate.core.policy import load_policy
from driftgate.serve.ipc.editor import edit_one
from driftgate.serve.processes import children
from driftgate.serve.processes.crash import CRASHED, report_crash
from driftgate.serve.processes.heartbeat import Heartbeat
from driftgate.serve.processes.shared_state import SharedState
from driftgate.serve.processes.socket_broker import SocketBroker
from driftgate.serve.processes.startup import listener, url_of, with_bound_port
from driftgate.settings import ServeSettings

RESTART_SECONDS = 1
"""The least time between two starts of a child."""
GRACE_SECONDS = 30
"""How long a child may run past its drain deadline, before it is killed."""
BAD_INPUT = 2

_AUDIT_NICENESS = 10
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)

Logging = Callable[[], AbstractContextManager[Callable[[], int]]]
"""Sets up a process's log, and yields a function that counts the lines dropped."""

log = structlog.get_logger()


@dataclass(slots=True)
class _Child:
    name: str
    pid: int = 0
    """0 while it is not running."""
    pipe: int = -1
    started: float = -RESTART_SECONDS
    last_status: int | None = None
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    hung: bool = False
    """Whether the last process of this name was killed because it hung."""

    def order(self, order: bytes) -> None:
        """A dying child may miss an order, so `_start` repeats the orders that still apply."""
        if self.pid:
            with suppress(BrokenPipeError):
                os.write(self.pipe, order)

    def signal(self, number: int) -> None:
        if self.pid:
            os.kill(self.pid, number)

    def kill_if_hung(self) -> None:
        if self.pid and self.heartbeat.has_stopped():
            self.hung = True
            self.signal(signal.SIGKILL)


class Supervisor:
    def __init__(self, settings: ServeSettings, logging: Logging) -> None:
        self._logging = logging
        self._policy = load_policy(settings.policy)
        tls_context(settings.ca_file)
        self._traffic, self._admin = (
            listener(settings.listen, "--listen"),
            listener(settings.admin, "--admin"),
        )
        self._settings = with_bound_port(settings, self._traffic)
        self._urls = {"url": url_of(self._traffic), "admin": url_of(self._admin)}
        self._to_auditor, self._to_editor = SocketBroker(), SocketBroker()
        self._signals, self._wakeup = socket.socketpair()
        self._shared = SharedState()
        self._auditor, self._relays = (
            _Child("dg-audit"),
            [_Child("dg-relay") for _ in range(settings.workers)],
        )
        self._children = [self._auditor, *self._relays]
        self._stopping = self._hurried = self._finishing = False
        self._deadline = math.inf
        self._status = 0

    def run(self) -> int:
        """Returns the exit status."""
        # The children inherit these settings, which shorten stalls. Threads give up the GIL sooner, and the
        # garbage collector runs seldom and skips the objects that were imported before the fork.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        gc.set_threshold(50_000, 50, 100)
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for watched in _SIGNALS:
            signal.signal(watched, lambda number, frame: None)
        while not self._stopping or any(child.pid for child in self._children):
            for child in self._children:
                if self._should_start(child) and time.monotonic() >= child.started + RESTART_SECONDS:
                    self._start(child)
            readable = select.select([self._signals, self._to_editor.listener], [], [], RESTART_SECONDS)[0]
            for number in self._signals.recv(64) if self._signals in readable else ():
                self._signalled(number)
            if self._to_editor.listener in readable and (end := self._to_editor.accept()):
                with end, suppress(OSError):
                    self._fork("dg-edit", partial(self._edit, end))
            self._reap()
            if self._stopping:
                self._wind_down()
            else:
                for child in self._children:
                    child.kill_if_hung()
        return self._status

    def _should_start(self, child: _Child) -> bool:
        """Relays that are draining still need an auditor."""
        needed = child is self._auditor and not (self._hurried or self._finishing)
        return not child.pid and (needed or not self._stopping)

    def _signalled(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._shared.request_reload()
            self._auditor.order(children.RELOAD)
        elif number == signal.SIGCHLD:
            pass
        elif not self._stopping:
            self._drain()
        elif not self._hurried:
            self._hurry()
        else:
            for child in self._children:
                child.signal(signal.SIGKILL)

    def _drain(self) -> None:
        self._stopping = True
        self._deadline = time.monotonic() + self._settings.drain_seconds + GRACE_SECONDS
        self._traffic.close()
        for child in self._children:
            child.order(children.DRAIN)
            child.signal(signal.SIGCONT)

    def _hurry(self) -> None:
        self._hurried = True
        self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        for child in self._children:
            child.order(children.HURRY)

    def _wind_down(self) -> None:
        """Stop the relays before the auditor, so that it gets all of their sampled replies."""
        if not (self._finishing or any(relay.pid for relay in self._relays)):
            self._finishing = True
            allowed = 0 if self._hurried else self._settings.drain_audit_seconds
            self._deadline = time.monotonic() + allowed + GRACE_SECONDS
            self._auditor.order(children.FINISH)
        if time.monotonic() > self._deadline:
            for child in self._children if self._finishing else self._relays:
                child.signal(signal.SIGKILL)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
                for child in (each for each in self._children if each.pid == ended[0]):
                    os.close(child.pipe)
                    first, child.pid, child.last_status = child.last_status is None, 0, status
                    if first and status == BAD_INPUT:
                        self._drain()
                        self._hurry()
                    if self._stopping and status:
                        self._status = self._status or _exit_status(status)

    def _start(self, child: _Child) -> None:
        child.started = time.monotonic()
        child.heartbeat.clear()
        theirs, child.pipe = os.pipe()
        try:
            child.pid = self._fork(child.name, partial(self._run_child, child, theirs))
        except OSError:  # out of memory or processes, for now
            os.close(child.pipe)
        else:
            child.hung = False
            if child is self._auditor and self._shared.reload_pending:
                child.order(children.RELOAD)
            if self._stopping:
                child.order(children.DRAIN)
        os.close(theirs)

    def _fork(self, name: str, work: Callable[[], None]) -> int:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            return os.fork() or self._as_child(name, work)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _as_child(self, name: str, work: Callable[[], None]) -> NoReturn:
        """Run `work` in a forked child, and exit.

        Signals stay blocked: a terminal or systemd signals every process, but only the supervisor should act.
        """
        status = CRASHED
        try:
            signal.set_wakeup_fd(-1)
            for child in self._children:
                if child.pid:
                    os.close(child.pipe)
            with suppress(OSError):
                Path("/proc/self/comm").write_text(name)
            work()
            status = 0
        except ConfigError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            status = BAD_INPUT
        except BaseException as error:
            report_crash(error)
        finally:
            os._exit(status)

    def _edit(self, end: socket.socket) -> None:
        self._traffic.close()
        self._admin.close()
        _lower_priority()
        edit_one(end)

    def _run_child(self, child: _Child, pipe: int) -> None:
        os.close(child.pipe)
        settings, policy = self._settings, self._policy
        with self._logging() as dropped:
            if child.last_status is not None:
                log.error("process restarted", process=child.name, status=child.last_status, hung=child.hung)
            if child.name == "dg-relay":
                self._admin.close()
                brokers = self._to_auditor, self._to_editor
                work = children.relay(settings, policy, self._traffic, brokers, pipe, self._shared)
            else:
                self._traffic.close()
                _lower_priority()
                broker, started = self._to_auditor, partial(log.info, "listening", **self._urls)
                work = children.audit(
                    settings, policy, self._admin, broker, pipe, self._shared, dropped, started
                )
            uvloop.run(child.heartbeat.beat_during(work))


def _exit_status(of_child: int) -> int:
    """Our exit status, given a child's. A native library may exit with 1, which would read as `fail`."""
    if of_child < 0:
        return 128 - of_child
    return BAD_INPUT if of_child == BAD_INPUT else CRASHED


def _lower_priority() -> None:
    """A batch process does not preempt others on waking. SCHED_IDLE could starve the admin port."""
    os.nice(_AUDIT_NICENESS)
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
