"""Keeping exit status 1 for a verdict of `fail`.

Python, click and rich also exit with 1: on an uncaught exception, on Ctrl-C, and when the output's reader has
gone. Each of those gets a status of its own here.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from driftgate.service.crash import CRASHED, report_crash

INTERRUPTED = 128 + signal.SIGINT
OUTPUT_CLOSED = 128 + signal.SIGPIPE


class Commands(click.Group):
    def make_context(self, *args: Any, **options: Any) -> click.Context:
        with _own_statuses():  # this prints --help and --version
            return super().make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _own_statuses():
            return super().invoke(ctx)


@contextmanager
def _own_statuses() -> Iterator[None]:
    try:
        try:
            yield
        except SystemExit as ended:
            if isinstance(ended.__context__, BrokenPipeError):  # rich has made an exit of it
                raise ended.__context__ from None
            _flush()
            raise
        _flush()
    except (SystemExit, click.exceptions.Exit, click.ClickException):
        raise
    except (KeyboardInterrupt, click.Abort):
        with suppress(OSError):
            click.echo("Interrupted.", err=True)
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        sys.exit(OUTPUT_CLOSED)
    except BaseException as error:
        report_crash(error)
        sys.exit(CRASHED)
    finally:
        try:
            _flush()
        except OSError:  # Python would try again as it exits, and then replace the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _flush() -> None:
    print(end="", flush=True)
