"""A PostgreSQL connection that gives up on a server that hangs. It needs the postgres extra.

TCP's own timeouts never fire while the server's kernel answers, and a stopped server enforces none itself.
"""

import time
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

SILENCE_SECONDS = 8
"""Longer than a writer waits for a lock."""

_Result = TypeVar("_Result")


class _Silent(psycopg.OperationalError):
    pass


class Connection(psycopg.Connection[Any]):
    def wait(self, gen: PQGen[_Result], *args: Any, **kwargs: Any) -> _Result:
        try:
            return super().wait(_unless_silent(gen), *args, **kwargs)
        except _Silent:
            self.close()
            raise


def _unless_silent(exchange: PQGen[_Result]) -> PQGen[_Result]:
    """psycopg resumes an exchange several times a second, with 0 if its socket is not ready."""
    heard = time.monotonic()
    try:
        wanted = next(exchange)
        while True:
            if ready := (yield wanted):
                heard = time.monotonic()
            elif time.monotonic() - heard > SILENCE_SECONDS:
                raise _Silent(f"no answer for {SILENCE_SECONDS} s")
            wanted = exchange.send(ready)
    except StopIteration as end:
        result: _Result = end.value
        return result
