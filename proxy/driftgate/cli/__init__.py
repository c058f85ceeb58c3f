"""The `driftgate` command. Exit status: 0 pass, 1 fail, 2 bad usage or input, 3 undecided, 70 a crash."""

import click

from driftgate.cli.calibrate import calibrate
from driftgate.cli.demo import demo
from driftgate.cli.doctor import doctor
from driftgate.cli.drill import drill
from driftgate.cli.explain import explain
from driftgate.cli.export import export
from driftgate.cli.lab import lab
from driftgate.cli.recordings import compare, record
from driftgate.cli.replay import replay
from driftgate.cli.report import report
from driftgate.cli.runs import runs
from driftgate.cli.serve import serve
from driftgate.cli.status import Commands


@click.group(
    cls=Commands,
    commands=[
        serve,
        drill,
        replay,
        calibrate,
        record,
        compare,
        doctor,
        runs,
        report,
        explain,
        export,
        demo,
        lab,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="driftgate")
def main() -> None:
    """Audit a candidate LLM server against a trusted reference.

    Any command exits with 2 for bad usage or input, 70 if driftgate crashes, 130 if it is interrupted, and
    141 if its output pipe is closed. None of these is a verdict.
    """
