"""`driftgate serve`: starts the proxy."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click

from driftgate.cli.logs import logging_to_stderr
from driftgate.cli.options import with_settings
from driftgate.serve.processes.supervisor import Supervisor
from driftgate.settings import ServeSettings


@click.command()
@with_settings(ServeSettings)
def serve(settings: ServeSettings) -> None:
    """Relay traffic to the candidate, and audit a sample of it on the reference."""
    # Each request in flight takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    @contextmanager
    def logging() -> Iterator[Callable[[], int]]:
        with logging_to_stderr(settings.log_format) as sink:
            yield lambda: sink.dropped

    sys.exit(Supervisor(settings, logging).run())
