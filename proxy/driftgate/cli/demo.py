"""`driftgate demo`: runs an honest build and a faulty one, each behind the real proxy in block mode."""

import asyncio
import logging
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import click
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from driftgate.cli.logs import logging_to_stderr
from driftgate.cli.options import BadInput
from driftgate.cli.report import write_report
from driftgate.core.config import ConfigError
from driftgate.core.evidence import Record
from driftgate.core.setting_types import Address
from driftgate.lab import LabError, download
from driftgate.lab.config import MODELS
from driftgate.offline.commands import stored_records
from driftgate.runs.recorder import headline_measures
from driftgate.runs.report import require_page_path
from driftgate.serve.processes import serving
from driftgate.serve.processes.crash import CRASHED
from driftgate.settings import ServeSettings

PROMPTS = (
    "Why is the sky blue?",
    "Write a haiku about rain.",
    "How do I boil an egg?",
    "Explain recursion simply.",
    "Describe the planet Mars.",
    "Give me a tip for sleep.",
    "What does a compiler do?",
    "Tell a story about a fox.",
)
REPLY_TOKENS = 40
LEDGER = "demo.db"


@dataclass(frozen=True, slots=True)
class Build:
    name: str
    title: str
    flags: tuple[str, ...]
    honest: bool = False


BUILDS = (
    Build("bfloat16", "Honest build: the same weights in bfloat16", ("--dtype", "bfloat16"), honest=True),
    Build("4-bit-kv-cache", "Faulty build: its KV cache is rounded to 4 bits", ("--fault", "kv-bits=4")),
)


class LabDidNotStart(click.ClickException):
    exit_code = CRASHED


@click.command()
@click.option(
    "--model", type=click.Choice(MODELS), default="smollm2", show_default=True, help="tiny needs no download."
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where to write the faulty build's report.  [default: a new temporary folder]",
)
def demo(model: str, output: Path | None) -> None:
    """Watch an honest build come out clean, and a faulty one be caught and blocked."""
    console = Console(highlight=False)
    try:
        if output:
            require_page_path(output)
        if model == "smollm2":
            console.print("Fetching HuggingFaceTB/SmolLM2-135M-Instruct (270 MB, the first time only)")
            download()
        with logging_to_stderr("console", logging.CRITICAL), tempfile.TemporaryDirectory() as folder:
            as_expected = asyncio.run(_demo(console, model, Path(folder)))
            output = output or Path(tempfile.mkdtemp(prefix="driftgate-demo-")) / "report.html"
            write_report(str(Path(folder) / LEDGER), BUILDS[-1].name, output)
    except (LabError, ConfigError) as error:
        raise BadInput(str(error)) from error
    if not as_expected:
        raise click.ClickException("the demo did not tell the two builds apart")
    console.print("To audit a server of your own: [bold]driftgate serve --candidate URL --reference URL")
    link = output.resolve().as_uri()
    console.print(f"See why the faulty build failed: {link}", soft_wrap=True, markup=False)


async def _demo(console: Console, model: str, folder: Path) -> bool:
    async with AsyncExitStack() as stack:
        console.print("Starting a float32 reference and two candidates")
        starting = [
            await stack.enter_async_context(_lab(model, flags)) for flags in ((), *(b.flags for b in BUILDS))
        ]
        reference, *candidates = [await _url(process) for process in starting]
        results = []
        for build, candidate in zip(BUILDS, candidates, strict=True):
            settings = ServeSettings.model_construct(
                candidate=candidate,
                reference=reference,
                listen=Address("127.0.0.1", 0),
                admin=Address("127.0.0.1", 0),
                sample_rate=1,
                mode="block",
                on_fail="continue",
                hold_seconds=120,
                ledger=str(folder / LEDGER),
                run=build.name,
                keep_content="violations",
            )
            results.append(await _try_build(console, build, settings))
        return all(results)


async def _try_build(console: Console, build: Build, settings: ServeSettings) -> bool:
    """Send the prompts through a proxy, print the results, and return whether they are as expected."""
    console.print(f"\n[bold]{build.title}")
    columns = SpinnerColumn(), "{task.description}", MofNCompleteColumn(), TimeElapsedColumn()
    async with serving(settings) as proxy, aiohttp.ClientSession(proxy.url) as client:
        with Progress(*columns, console=console) as progress:
            bar = progress.add_task("Generating, then auditing on the reference", total=len(PROMPTS))
            asking = [asyncio.create_task(_ask(client, number)) for number in range(len(PROMPTS))]
            for task in asking:
                task.add_done_callback(lambda _: progress.advance(bar))
            replies = await asyncio.gather(*asking)
    verdict = proxy.auditor.verdict()
    records = sorted(stored_records(settings.ledger, verdict["run"]["id"]), key=lambda record: record.time)
    _show(console, replies, records)
    summary = f"Verdict: {verdict['verdict']}. {verdict['reasons'][0]['message']}"
    console.print(Padding(summary, (0, 2, 1, 2), expand=False))
    if build.honest:
        return [record.outcome for record in records] == ["clean"] * len(PROMPTS)
    return bool(verdict["verdict"] == "fail")


async def _ask(client: aiohttp.ClientSession, number: int) -> Text:
    """Send one prompt, and return what the client got. Every other request is greedy."""
    body = {"model": "lab", "messages": [{"role": "user", "content": PROMPTS[number]}]}
    options = {"max_tokens": REPLY_TOKENS, "temperature": 0.8 * (number % 2), "seed": number}
    async with client.post("/v1/chat/completions", json=body | options) as reply:
        answer = await reply.json()
    if reply.status != 200:
        return Text(f"{reply.status} {answer['error']['code']}", style="red")
    text = " ".join(answer["choices"][0]["message"]["content"].split())
    return Text.assemble(("200 ", "green"), "".join(filter(str.isprintable, text)))


def _show(console: Console, replies: list[Text], records: list[Record]) -> None:
    columns = Column("Prompt", no_wrap=True), Column("The client got", no_wrap=True, ratio=1)
    table = Table(*columns, box=box.SIMPLE_HEAD, expand=True)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        table.add_row(prompt, reply)
    console.print(table)
    outcomes = [record.outcome for record in records]
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes))
    kls = [kl for record in records if (kl := headline_measures(record).get("mean_kl")) is not None]
    kl_range = f" Mean KL from {min(kls):.2g} to {max(kls):.2g} nats." if kls else ""
    console.print(f"  Audits: [bold]{counts}[/].{kl_range}")
    for record in [record for record in records if record.findings][:3]:
        console.print(f"  {record.findings[0].message}", markup=False)


@asynccontextmanager
async def _lab(model: str, flags: tuple[str, ...]) -> AsyncIterator[asyncio.subprocess.Process]:
    command = [sys.executable, "-m", "driftgate", "lab", "--model", model, "--listen", "127.0.0.1:0", *flags]
    process = await asyncio.create_subprocess_exec(
        *command,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _url(process: asyncio.subprocess.Process) -> str:
    assert process.stdout is not None
    banner = (await process.stdout.readline()).decode().split()
    if not banner:
        raise LabDidNotStart("a lab server did not start")
    return banner[-1]
