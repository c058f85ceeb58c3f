"""A PostgreSQL connection that gives up on a server that hangs. It needs the postgres extra.

TCP timeouts do not fire while the server's kernel still answers, and a frozen server enforces no timeouts.
"""

import time
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

SILENCE_SECONDS = 8
"""Longer than the `lock_timeout` in `database`, so that waiting for a lock is not mistaken for a hang."""

_Result = TypeVar("_Result")


class _NoAnswerError(psycopg.OperationalError):
    pass


class Connection(psycopg.Connection[Any]):
    def wait(self, gen: PQGen[_Result], *args: Any, **kwargs: Any) -> _Result:
        try:
            return super().wait(_with_timeout(gen), *args, **kwargs)
        except _NoAnswerError:
            self.close()
            raise


def _with_timeout(exchange: PQGen[_Result]) -> PQGen[_Result]:
    """Wrap psycopg's generator. It is resumed several times a second, with 0 if the socket is not ready."""
    heard = time.monotonic()
    try:
        wanted = next(exchange)
        while True:
            if ready := (yield wanted):
                heard = time.monotonic()
            elif time.monotonic() - heard > SILENCE_SECONDS:
                raise _NoAnswerError(f"no answer for {SILENCE_SECONDS} s")
            wanted = exchange.send(ready)
    except StopIteration as end:
        result: _Result = end.value
        return result
