"""Makes sure that exit status 1 always means a verdict of `fail`.

By default, Python, click and rich also exit with 1 on an uncaught exception, on Ctrl-C, and on a broken
output pipe. This module gives each of the three a different status.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from driftgate.serve.processes.crash import CRASHED, report_crash

INTERRUPTED = 128 + signal.SIGINT
OUTPUT_CLOSED = 128 + signal.SIGPIPE


class Commands(click.Group):
    def make_context(self, *args: Any, **options: Any) -> click.Context:
        with _distinct_exit_statuses():  # --help and --version print while the arguments are parsed
            return super().make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _distinct_exit_statuses():
            return super().invoke(ctx)


@contextmanager
def _distinct_exit_statuses() -> Iterator[None]:
    try:
        try:
            yield
        except SystemExit as ended:
            if isinstance(ended.__context__, BrokenPipeError):  # rich turns a broken pipe into exit 1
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
        except OSError:  # Python would flush again at exit, fail, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _flush() -> None:
    print(end="", flush=True)
