"""Reports a crash of driftgate itself."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress

CRASHED = os.EX_SOFTWARE
"""The exit status, 70. Python's own for an uncaught exception is 1, which here is the verdict `fail`."""


def report_crash(error: BaseException) -> None:
    """Print the traceback. An exception's message could quote a prompt, so only its type is shown."""
    with suppress(OSError):
        print(
            *_tracebacks(error, set()),
            "driftgate crashed. That says nothing about the candidate.",
            sep="",
            file=sys.stderr,
            flush=True,
        )


def _tracebacks(error: BaseException, seen: set[int]) -> Iterator[str]:
    """The lines of the error's traceback, after the tracebacks of its causes."""
    seen.add(id(error))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (error.__cause__ or error.__context__, *members):
        if earlier is not None and id(earlier) not in seen:
            yield from _tracebacks(earlier, seen)
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__name__}\n\n"
